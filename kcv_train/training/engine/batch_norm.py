"""Other ways for BatchNorm layers to train on TensorFlow, in force only while a step is traced.

The layers themselves stay as Keras made them, so a saved model runs on any backend.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import keras
import tensorflow as tf

from kcv_train._compat import keras_internals
from kcv_train.training.engine.pure import Tensor

_Norm: TypeAlias = keras.layers.BatchNormalization


@contextlib.contextmanager
def synchronized(layers: Sequence[_Norm]) -> Iterator[None]:
    """Takes the statistics over all replicas."""
    for layer in layers:
        layer.synchronized = True
    try:
        yield
    finally:
        for layer in layers:
            layer.synchronized = False


@contextlib.contextmanager
def fused(layers: Sequence[_Norm]) -> Iterator[None]:
    """Uses one kernel where Keras has a dozen ops, each of which passes over the activations."""
    plain = [
        layer
        for layer in layers
        if type(layer) is _Norm
        and not (layer.synchronized or layer.renorm or "call" in vars(layer))
    ]
    for layer in plain:
        keras_internals.override_call(layer, functools.partial(_fused_call, layer))
    try:
        yield
    finally:
        for layer in plain:
            keras_internals.override_call(layer, None)


def _fused_call(
    layer: _Norm, inputs: Tensor, training: bool = False, mask: Tensor = None
) -> Tensor:
    images = len(inputs.shape) == 4 and layer.axis in (-1, 3)
    usual = images and mask is None and inputs.dtype in (tf.float32, tf.bfloat16)
    if not (usual and training and layer.trainable and layer.variable_dtype == "float32"):
        return _Norm.call(layer, inputs, training=training, mask=mask)
    channels = inputs.shape[-1:]
    outputs, mean, unbiased = tf.compat.v1.nn.fused_batch_norm(
        inputs,
        layer.gamma.value if layer.scale else tf.ones(channels),
        layer.beta.value if layer.center else tf.zeros(channels),
        epsilon=layer.epsilon,
    )
    count = tf.cast(tf.reduce_prod(tf.shape(inputs)[:3]), tf.float32)
    variance = unbiased * (1 - 1 / count)  # Keras averages the biased one.
    for average, value in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
        average.assign(average.value * layer.momentum + value * (1 - layer.momentum))
    return outputs
