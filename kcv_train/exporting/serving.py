"""The exported model: preprocessing, the network in float32, and calibrated probabilities."""

from typing import Any, NamedTuple

import keras
import tensorflow as tf

from kcv_train.data.images import eval_transform_portable
from kcv_train.models.surgery import precision

IMAGES = tf.TensorSpec([None, None, None, 3], tf.uint8, name="images")


class Stages(NamedTuple):
    """Three models, each feeding the next. Only the network may be quantised."""

    preprocessing: keras.Model
    network: keras.Model
    head: keras.Model

    def whole(self) -> keras.Model:
        images = keras.Input((None, None, 3), dtype="uint8", name="images")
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
        return Stages(eval_transform_portable.build(metadata), network, head)
