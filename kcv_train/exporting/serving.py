"""The exported model: preprocessing, the network in float32, and calibrated probabilities."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from kcv_train.data.images import eval_transform_portable
from kcv_train.models.surgery import precision


def signature(model: keras.Model) -> list[tf.TensorSpec]:
    return [tf.TensorSpec(model.input_shape, model.inputs[0].dtype, name="images")]


class Stages(NamedTuple):
    """Three models, each feeding the next. Only the network may be quantised."""

    preprocessing: keras.Model
    network: keras.Model
    head: keras.Model

    def whole(self) -> keras.Model:
        images = keras.Input(self.preprocessing.input_shape[1:], dtype="uint8", name="images")
        with precision.global_policy("float32"):
            # Augmentation layers would otherwise act in a plain call.
            logits = self.network(self.preprocessing(images), training=False)
            return keras.Model(images, self.head(logits), name="export")


def stages(model: keras.Model, metadata: dict[str, Any]) -> Stages:
    with precision.global_policy("float32"):
        if precision.mixed_policy(model):
            weights = model.get_weights()
            model = precision.rebuilt(model, "float32", own_classes=True)
            model.set_weights(weights)
        network = keras.Model(model.inputs[0], model.get_layer("logits").output, name="network")
        logits = keras.Input(network.output.shape[1:], name="logits")
        scaled = keras.layers.Rescaling(1 / metadata.get("temperature", 1.0), name="temperature")
        activation = keras.layers.Activation("sigmoid" if metadata["multi_label"] else "softmax")
        head = keras.Model(logits, activation(scaled(logits)), name="probabilities")
        if not metadata.get("fixed_input"):
            return Stages(eval_transform_portable.build(metadata), network, head)
        images = keras.Input((*metadata["image_size"], 3), dtype="uint8", name="images")
        return Stages(keras.Model(images, keras.ops.cast(images, "float32")), network, head)


def resizer(metadata: dict[str, Any]) -> Callable[[Any], tf.Tensor]:
    """Returns a function from images of any size to uint8 ones that the export takes."""
    if not metadata.get("fixed_input"):
        return tf.identity
    with precision.global_policy("float32"):
        resize = compiled(eval_transform_portable.build(metadata))
    return lambda images: tf.cast(resize(images), tf.uint8)


def compiled(model: keras.Model) -> Callable[[Any], tf.Tensor]:
    return tf.function(model, input_signature=signature(model), autograph=False)
