"""A `.keras` file that has the preprocessing inside."""

import keras
import tensorflow as tf

from kcv_train.exporting import conversion, serving
from kcv_train.exporting.formats import catalog


def convert(stages: serving.Stages, job: conversion.Job) -> None:
    stages.whole().save(job.path)
    catalog.attach(job.path, job.metadata, job.precision)


def runner(path: str) -> conversion.Runner:
    model = keras.saving.load_model(path, compile=False)
    run = tf.function(model, input_signature=serving.signature(model), autograph=False)
    return lambda images: run(images).numpy()
