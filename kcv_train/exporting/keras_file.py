"""A `.keras` file that has the preprocessing inside."""

import keras
import tensorflow as tf

from kcv_train.exporting import formats, jobs, serving


def convert(stages: serving.Stages, job: jobs.Job) -> None:
    stages.whole().save(job.path)
    formats.attach(job.path, job.note, job.precision)


def runner(path: str) -> jobs.Runner:
    model = keras.saving.load_model(path, compile=False)
    run = tf.function(model, input_signature=[serving.IMAGES], autograph=False)
    return lambda images: run(images).numpy()
