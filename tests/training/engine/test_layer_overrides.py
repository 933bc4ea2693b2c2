"""The fused forms of layers on a CPU, against Keras's own and against formulas."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

from kcv_train.models.architectures.vit_layers import ExactGelu
from kcv_train.training.engine import layer_overrides


@pytest.mark.parametrize("options", [{}, {"scale": False, "center": False}, {"axis": 1}])
def test_fused_batch_norm_gives_keras_s_outputs_gradients_and_averages(options):
    images = tf.constant(np.random.default_rng(0).normal(3, 2, (2, 3, 2, 5)), tf.float32)

    def results(fused):
        layer = keras.layers.BatchNormalization(momentum=0.7, epsilon=0.1, **options)
        layer.build(images.shape)

        @tf.function(autograph=False)
        def passes(images):
            outputs = layer(images, training=True)
            weights = [weight.value for weight in layer.trainable_weights]
            return outputs, *tf.gradients(outputs**3, [images, *weights])

        with layer_overrides.fused([layer] * fused):
            graph = passes.get_concrete_function(images)
        assert "call" not in vars(layer)
        kinds = {op.type for op in graph.graph.get_operations()}
        assert ("FusedBatchNormV3" in kinds) == (fused and "axis" not in options)
        return *graph(images), layer.moving_mean, layer.moving_variance

    for ours, theirs in zip(results(True), results(False), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)


def traced(layer, shape, dtype="float32"):
    """Returns a function for the layer's outputs and their gradient, and the kinds of its ops."""

    @tf.function(autograph=False)
    def passes(x):
        outputs = layer(x)
        return outputs, *tf.gradients(outputs * 3, x)

    with layer_overrides.fused([layer]):
        function = passes.get_concrete_function(tf.TensorSpec(shape, dtype))
    return function, {op.type for op in function.graph.get_operations()}


@pytest.mark.parametrize("batch", [2, None])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 2**-8)])
def test_fused_gelu_follows_the_normal_distribution(dtype, tolerance, batch):
    x = np.arange(-64, 64).reshape(2, 4, 16) / 8
    function, kinds = traced(ExactGelu(dtype=dtype), (batch, 4, 16), dtype)
    assert ("Erf" in kinds) == (batch is None)
    expected = x * stats.norm.cdf(x), 3 * (stats.norm.cdf(x) + x * stats.norm.pdf(x))
    for ours, theirs in zip(function(tf.cast(x, dtype)), expected, strict=True):
        np.testing.assert_allclose(tf.cast(ours, "float32"), theirs, rtol=tolerance, atol=1e-5)


@pytest.mark.parametrize("batch", [2, None])
@pytest.mark.parametrize("activation", [None, lambda x: keras.ops.softmax(x, axis=1)])
def test_fused_dense_gives_keras_s_outputs_for_a_sequence(activation, batch):
    x = tf.constant(np.random.default_rng(0).normal(size=(2, 3, 4)), tf.float32)
    layer = keras.layers.Dense(5, activation, bias_initializer="random_normal")
    expected = layer(x)
    function, _ = traced(layer, (batch, 3, 4))
    (bias_add,) = [op for op in function.graph.get_operations() if op.type == "BiasAdd"]
    assert bias_add.inputs[0].shape.rank == (2 if batch and not activation else 3)
    np.testing.assert_allclose(function(x)[0], expected, atol=1e-6)


def test_a_run_on_a_cpu_fuses_its_layers(train, monkeypatch):
    used = set()
    for kind, call in list(layer_overrides._FUSED.items()):

        def recording(layer, inputs, call=call, **options):
            used.add(type(layer))
            return call(layer, inputs, **options)

        monkeypatch.setitem(layer_overrides._FUSED, kind, recording)
    train(epochs=1)
    assert used == {keras.layers.BatchNormalization, keras.layers.Dense}
