"""Makes one of our classifiers out of a model that someone else wrote."""

from collections.abc import Callable
from typing import Any, TypeAlias

import keras
import numpy as np
from keras import KerasTensor, layers, ops

from kcv_train.errors import UsageError
from kcv_train.models.architectures import common
from kcv_train.models.surgery import graph, heads

Own: TypeAlias = keras.Model | Callable[..., keras.Model]
NAME = "Custom"
_SQUASHES = (keras.activations.softmax, keras.activations.sigmoid)
_CONTRACT = (
    "`model` is a keras.Model, or a function (input_shape, num_classes, **model_kwargs) that "
    "returns one. It takes RGB images in 0-255 and gives scores, features or a feature map."
)


def instance(own: Own, images: KerasTensor, classes: int, kwargs: dict[str, Any]) -> keras.Model:
    """Returns a copy of the user's model, or of what their builder returns.

    Copying through its configuration also proves, before any training, that it can be saved.
    """
    if not isinstance(own, keras.Layer) and callable(own):
        try:
            own = own(images.shape[1:], classes, **kwargs)
        except TypeError as error:
            raise UsageError(f"Your builder failed ({error}). {_CONTRACT}") from error
    elif kwargs:
        raise UsageError("`model_kwargs` go to a builder, but `model` is built. Leave them out.")
    if not isinstance(own, keras.Model):
        raise UsageError(f"{_CONTRACT} Received: {type(own).__name__}.")
    try:
        copy = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(own))
    except (TypeError, ValueError, NotImplementedError) as error:
        while error.__context__:
            error = error.__context__  # type: ignore[assignment]
        raise UsageError(
            f"Your model could not be loaded again once saved ({graph.cause(error)}). Give its "
            "own classes `get_config` and @keras.saving.register_keras_serializable(), and use "
            "them in place of Lambda layers."
        ) from None
    graph.adopt_precision(copy)
    if own.weights:
        if len(copy.weights) != len(own.weights):
            copy(common.images(images.shape[1:3]))
        copy.set_weights(own.get_weights())
    return copy


def classifier(
    model: keras.Model, x: KerasTensor, classes: int
) -> tuple[KerasTensor, heads.Trained]:
    """Returns our logits for `x`, and the values of the dense layer that they replace."""
    try:
        inputs = keras.Input(x.shape[1:], dtype=x.dtype)
        output = graph.replay(model, inputs) if graph.is_graph(model) else model(inputs)
        if not isinstance(output, KerasTensor) or len(output.shape) not in (2, 3, 4):
            raise ValueError(f"it gives {output}")
    except (ValueError, TypeError, RuntimeError) as error:
        raise UsageError(
            f"The model does not work on {x.shape[1]}x{x.shape[2]} RGB images "
            f"({graph.cause(error)}). Check `image_size`. {_CONTRACT}"
        ) from error
    features, dense = _without_classifier(output)
    rate = 0.0
    if dense and type(dropout := graph.producer(features)) is layers.Dropout:
        features, rate = graph.before(features), dropout.rate
    x = _onto(x, inputs, features)
    if dense:
        kernel, *bias = dense.get_weights()
        values = [kernel, bias[0] if bias else np.zeros(dense.units, "float32")]
        x = layers.Dropout(rate, name="head_dropout")(x) if rate else x
        logits = common.logits(x, classes, dense.kernel_initializer, dense.kernel_regularizer)
        return logits, heads.Trained([values] if dense.units > 1 else [])
    if output.shape[1:] == (classes,):  # Scores from a classifier that is out of our reach.
        if _gives_probabilities(model, inputs.shape):
            x = ops.log(ops.maximum(ops.cast(x, "float32"), 1e-30))
        return common.logits(x, classes, "identity"), heads.Trained()
    if len(x.shape) > 2:
        pool = layers.GlobalAveragePooling2D if len(x.shape) == 4 else layers.GlobalAveragePooling1D
        x = pool(name="head_pool")(x)
    return common.logits(x, classes, "glorot_uniform"), heads.Trained()


def _without_classifier(output: KerasTensor) -> tuple[KerasTensor, layers.Dense | None]:
    x, last = output, graph.producer(output)
    if isinstance(last, layers.Softmax) or (
        isinstance(last, layers.Activation)
        and last.activation in (*_SQUASHES, keras.activations.linear)
    ):
        x = graph.before(x)
        last = graph.producer(x)
    plain = isinstance(last, layers.Dense) and len(x.shape) == 2
    if plain and last.activation in (*_SQUASHES, keras.activations.linear):
        return graph.before(x), last
    return x, None


def _onto(x: KerasTensor, inputs: KerasTensor, features: KerasTensor) -> KerasTensor:
    """Applies the graph from `inputs` to `features`; as one layer if its names clash with ours."""
    body = keras.Model(inputs, features, name="body")
    ours = ("images", "logits", "probabilities", "head_", graph.producer(x).name)
    clash = any(layer.name.startswith(ours) for layer in body.layers[1:])
    return body(x) if clash else graph.replay(body, x)


def _gives_probabilities(model: keras.Model, shape: tuple[int, ...]) -> bool:
    pixels = np.random.default_rng(0).uniform(0, 255, (2, *shape[1:])).astype("float32")
    scores = ops.convert_to_numpy(ops.cast(model(pixels), "float32"))
    return bool((scores >= 0).all() and np.allclose(scores.sum(-1), 1, atol=0.02))
