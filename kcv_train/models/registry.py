"""The models that can be asked for by name, and what they all have in common."""

import re
from typing import Any

import keras

from kcv_train.errors import UsageError, did_you_mean
from kcv_train.models import weights_index
from kcv_train.models.architectures import (
    applications,
    common,
    keras_cv_hub,
    resnet,
    small,
    vit,
    yolo,
)
from kcv_train.models.architectures.common import Architecture
from kcv_train.models.surgery import graph

#: What `kcv-train models` calls each file's models.
FAMILIES = {
    "ResNet v1b": resnet.architectures,
    "Vision transformers": vit.architectures,
    "YOLOv5 classifiers": yolo.architectures,
    "For 28 to 32 pixels": small.architectures,
    "keras.applications": applications.architectures,
    "KerasCV (needs the keras-cv extra)": keras_cv_hub.architectures,
}


def _architectures() -> dict[str, Architecture]:
    return {name: each for family in FAMILIES.values() for name, each in family().items()}


def names() -> list[str]:
    """Returns the name of every model."""
    return sorted(_architectures())


def check_name(name: str) -> str:
    """Returns a model's name as we spell it, forgiving case, "-" and "_". Builds nothing."""
    if name.startswith(weights_index.KERAS_HUB):
        return name
    known = names()
    spellings = {
        weights_index.key(f"{each}Backbone"): each for each in keras_cv_hub.architectures()
    }
    spellings.update({weights_index.key(each): each for each in known})
    if found := spellings.get(weights_index.key(name)):
        return found
    hint = did_you_mean(name, known) or " `kcv-train models` lists them."
    raise UsageError(f"There is no model named {name!r}.{hint}")


def build(
    name: str,
    num_classes: int,
    image_size: tuple[int, int],
    kwargs: dict[str, Any],
    multi_label: bool = False,
) -> keras.Model:
    """Returns a randomly initialised functional model.

    It takes RGB in 0-255 and normalises inside itself. Its last two layers, "logits" and
    "probabilities", compute in float32 whatever the global dtype policy is.

    Args:
        image_size: Height and width of the input.
        kwargs: The architecture's own options, such as MobileNet's `alpha`.
        multi_label: Give a sigmoid per class instead of a softmax over them.
    """
    name = check_name(name)
    images = common.images(image_size)
    return finish(images, apply(name, images, num_classes, kwargs), name, multi_label)


def apply(
    name: str, images: keras.KerasTensor, num_classes: int, kwargs: dict[str, Any], **ours: Any
) -> keras.KerasTensor:
    """Returns a new model's logits. `ours` are arguments that need not be among its options."""
    check_options(name, kwargs)
    try:
        return _architectures()[name].apply(images, num_classes, **kwargs, **ours)
    except UsageError:
        raise
    except (ValueError, TypeError) as error:
        given = f" with model_kwargs={kwargs}" if kwargs else ""
        raise UsageError(
            f"{name} cannot be built for {images.shape[1]}x{images.shape[2]} images{given}: "
            f"{graph.cause(error)}. Change `image_size`{' or `model_kwargs`' if kwargs else ''}."
        ) from error


def finish(
    images: keras.KerasTensor, logits: keras.KerasTensor, name: str, multi_label: bool
) -> keras.Model:
    activation = "sigmoid" if multi_label else "softmax"
    outputs = keras.layers.Activation(activation, dtype="float32", name="probabilities")(logits)
    return keras.Model(images, outputs, name=layer_name(name))


def layer_name(name: str) -> str:
    """Returns a model's name in the characters that Keras allows."""
    return re.sub(r"[^\w.-]", "_", name)


def check_options(name: str, kwargs: dict[str, Any]) -> None:
    options = _architectures()[name].options
    accepted = f"It takes: {', '.join(options)}." if options else "It takes none."
    for key in kwargs:
        if key in applications.SET_BY_US and key not in options:
            reason = applications.SET_BY_US[key]
            raise UsageError(f"Remove `{key}` from `model_kwargs`: {reason}.")
        if key not in options:
            hint = did_you_mean(key, options) or f" {accepted}"
            raise UsageError(f"`model_kwargs` has `{key}`, which is no option of {name}.{hint}")
