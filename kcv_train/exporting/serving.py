"""The model that is exported: framing, the network in float32, and calibrated probabilities."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from kcv_train.data.images import eval_transform_portable

IMAGES = tf.TensorSpec([None, None, None, 3], tf.uint8, name="images")
_HALVES = ("mixed_float16", "mixed_bfloat16", "float16", "bfloat16")


class Stages(NamedTuple):
    """Three models, each feeding the next. Only the network may be quantised."""

    eval_transform_portable: keras.Model
    network: keras.Model
    head: keras.Model

    def whole(self) -> keras.Model:
        images = keras.Input((None, None, 3), dtype="uint8", name="images")
        with _float32_policy():
            # Augmentation layers would otherwise act in a plain call.
            logits = self.network(self.framing(images), training=False)
            return keras.Model(images, self.head(logits), name="export")


def stages(model: keras.Model, note: dict[str, Any]) -> Stages:
    with _float32_policy():
        model = _in_float32(model)
        network = keras.Model(model.inputs[0], model.get_layer("logits").output, name="network")
        logits = keras.Input(network.output.shape[1:], name="logits")
        cooled = keras.layers.Rescaling(1 / note.get("temperature", 1.0), name="temperature")
        activation = keras.layers.Activation("sigmoid" if note["multi_label"] else "softmax")
        head = keras.Model(logits, activation(cooled(logits)), name="probabilities")
        return Stages(eval_transform_portable.build(note), network, head)


@contextlib.contextmanager
def _float32_policy() -> Iterator[None]:
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy("float32")
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)


def _in_float32(model: keras.Model) -> keras.Model:
    """Returns a copy that computes in float32, if the model was built for mixed precision."""
    layers = list(model._flatten_layers())
    if not any(layer.compute_dtype in _HALVES for layer in layers):
        return model
    # The user's own layers need not be registered: their classes are at hand.
    classes = {type(layer).__name__: type(layer) for layer in layers}
    own = {name: kind for name, kind in classes.items() if kind.__module__.split(".")[0] != "keras"}
    config = _widened(keras.saving.serialize_keras_object(model))
    config.pop("compile_config", None)
    copy = keras.saving.deserialize_keras_object(config, custom_objects=own)
    copy.set_weights(model.get_weights())
    return copy


def _widened(config: Any) -> Any:
    if isinstance(config, dict):
        return {key: _widened(value) for key, value in config.items()}
    if isinstance(config, list | tuple):
        return type(config)(map(_widened, config))
    return "float32" if isinstance(config, str) and config in _HALVES else config
