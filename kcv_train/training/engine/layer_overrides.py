"""Other ways for layers to compute on TensorFlow, in force only while a step is traced.

The layers themselves stay as Keras made them, so a saved model runs on any backend.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import keras
import tensorflow as tf

from kcv_train._compat import keras_internals
from kcv_train.models.architectures.vit_layers import ExactGelu, erf_gelu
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
def fused(layers: Sequence[keras.Layer]) -> Iterator[None]:
    """For a CPU without XLA, where each op passes over all of the activations."""
    known = [layer for layer in layers if type(layer) in _FUSED and "call" not in vars(layer)]
    for layer in known:
        keras_internals.override_call(layer, functools.partial(_FUSED[type(layer)], layer))
    try:
        yield
    finally:
        for layer in known:
            keras_internals.override_call(layer, None)


def _batch_norm(
    layer: _Norm, inputs: Tensor, training: bool = False, mask: Tensor = None
) -> Tensor:
    """One kernel, where Keras has a dozen ops."""
    images = len(inputs.shape) == 4 and layer.axis in (-1, 3)
    plain = not (layer.synchronized or layer.renorm)
    usual = images and plain and mask is None and inputs.dtype in (tf.float32, tf.bfloat16)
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


def _dense(layer: keras.layers.Dense, inputs: Tensor, training: bool | None = None) -> Tensor:
    """TensorFlow fuses the bias into the product only if the input is a matrix."""
    if not (_has_fixed_shape(inputs) and layer.activation is keras.activations.linear):
        return keras.layers.Dense.call(layer, inputs, training)
    rows = keras.layers.Dense.call(layer, tf.reshape(inputs, (-1, inputs.shape[-1])), training)
    return tf.reshape(rows, (*inputs.shape[:-1], layer.units))


def _gelu(layer: ExactGelu, inputs: Tensor) -> Tensor:
    """One compiled kernel each way. It would be compiled again for every new shape."""
    if not _has_fixed_shape(inputs):
        return ExactGelu.call(layer, inputs)

    @tf.custom_gradient
    def gelu(x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        return _gelu_forward(x), lambda gradient: _gelu_backward(x, gradient)

    return gelu(inputs)


_gelu_forward = tf.function(erf_gelu, jit_compile=True, autograph=False)


@tf.function(jit_compile=True, autograph=False)
def _gelu_backward(x: Tensor, gradient: Tensor) -> Tensor:
    return tf.gradients(erf_gelu(x), x, gradient)[0]


def _has_fixed_shape(inputs: Tensor) -> bool:
    return isinstance(inputs, tf.Tensor) and inputs.shape.is_fully_defined()


_FUSED: dict[type, Callable[..., Tensor]] = {
    _Norm: _batch_norm,
    keras.layers.Dense: _dense,
    ExactGelu: _gelu,
}
