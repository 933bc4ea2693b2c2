"""The models of `keras.applications`, with their input scaling built in."""

import contextlib
import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from typing import Any

import keras

from kcv_train.errors import UsageError
from kcv_train.models.architectures import common
from kcv_train.models.surgery import graph
from kcv_train.models.weights import hub

#: Arguments of the Keras constructors that are not the user's to give, and why.
SET_BY_US = {
    "classes": "the number of classes comes from the data",
    "classifier_activation": "the labels decide between softmax and sigmoid",
    "include_preprocessing": "every model scales its own input",
    "include_top": "the model always has its head",
    "input_shape": "set `image_size` instead",
    "input_tensor": "set `image_size` instead",
    "name": "set `model_name` instead",
    "pooling": "the model's own head does the pooling",
    "weights": "set `pretrained` instead",
}

Scaling = Callable[[keras.KerasTensor], keras.KerasTensor]

# By the module that defines the family. None: the network has its own scaling layers.
_SCALING: dict[str, Scaling | None] = {
    "convnext": None,
    "densenet": common.imagenet_scaling,
    "efficientnet": None,
    "efficientnet_v2": None,
    "inception_resnet_v2": common.symmetric_scaling,
    "inception_v3": common.symmetric_scaling,
    "mobilenet": common.symmetric_scaling,
    "mobilenet_v2": common.symmetric_scaling,
    "mobilenet_v3": None,
    "nasnet": common.symmetric_scaling,
    "resnet": common.caffe_scaling,
    "resnet_v2": common.symmetric_scaling,
    "vgg16": common.caffe_scaling,
    "vgg19": common.caffe_scaling,
    "xception": common.symmetric_scaling,
}


def architectures() -> dict[str, common.Architecture]:
    """Returns the models of every family whose input scaling is known."""
    found = {}
    for name, constructor in inspect.getmembers(keras.applications, inspect.isfunction):
        family = constructor.__module__.rpartition(".")[2]
        if family in _SCALING:
            parameters = inspect.signature(constructor).parameters
            found[name] = common.Architecture(
                apply=functools.partial(_apply, constructor, _SCALING[family]),
                options=tuple(key for key in parameters if key not in SET_BY_US),
            )
    return found


def _apply(
    constructor: Callable[..., keras.Model],
    scaling: Scaling | None,
    images: keras.KerasTensor,
    num_classes: int,
    **options: Any,
) -> keras.KerasTensor:
    network = constructor(
        weights=None,
        input_tensor=scaling(images) if scaling else images,
        input_shape=images.shape[1:],
        classes=num_classes,
        **options,
    )
    # Swap the classifier for its float32 twin. The MobileNets' is a 1x1 convolution of one pixel.
    classifier = next(layer for layer in reversed(network.layers) if layer.weights)
    features = classifier.input
    if len(features.shape) > 2:
        features = keras.layers.Flatten(name="features")(features)
    return common.logits(features, num_classes, classifier.kernel_initializer)


def with_imagenet_weights(
    name: str, image_size: tuple[int, int], options: dict[str, Any], top: bool
) -> keras.Model:
    """Returns Keras's own model, with the weights that it downloads."""
    constructor = functools.partial(
        getattr(keras.applications, name), weights="imagenet", include_top=top, **options
    )
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(sys.stderr):
            warnings.simplefilter("ignore")
            try:  # The MobileNets have weights for several sizes; other tops insist on one.
                return constructor(input_shape=(*image_size, 3))
            except ValueError:
                return constructor()
    except Exception as error:  # A failed download is a bare Exception.
        raise UsageError(
            f"Could not get Keras's ImageNet weights for {name} ({graph.cause(error)}). "
            f"{hub.OTHER_WAYS}"
        ) from None
