"""From settled settings to a model with its pretrained weights and its head."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import KerasTensor

from kcv_train.config import FRAMING, Config
from kcv_train.errors import UsageError
from kcv_train.models import model_settings, registry, weights_index
from kcv_train.models.architectures import applications, common, keras_cv_hub, vit
from kcv_train.models.surgery import adopt as owns
from kcv_train.models.surgery import graph, heads
from kcv_train.models.surgery.heads import Trained
from kcv_train.models.weights import hub, hub_config, keras_weights, pretrained, torch_weights
from kcv_train.models.weights.hub_config import Published
from kcv_train.models.weights.pretrained import KerasFile

#: Logits from pretrained layers and a new classifier, and the head that came with the weights.
Start = tuple[KerasTensor, Trained]

_IMAGENET_NAMES = "hf://microsoft/resnet-50"  # Its configuration lists them; timm's do not.


def create(
    config: Config, class_names: Sequence[str], multi_label: bool, own: owns.Own | None = None
) -> keras.Model:
    """Returns the model of settled settings, or one made from the user's `own` model or builder."""
    images, classes = common.images(config.image_size), len(class_names)
    if own is None:
        logits, trained = _start(config, images, classes)
    else:
        instance = owns.instance(own, images, classes, config.model_kwargs)
        logits, trained = owns.classifier(instance, images, classes)
    name = owns.NAME if own is not None else str(config.model_name)
    model = registry.finish(images, heads.shaped(logits, config), name, multi_label)
    heads.restore(model, trained, class_names)
    return model


def from_hub(reference: str) -> tuple[keras.Model, dict[str, Any]]:
    """Returns a classifier of the Hub, whole, and the note that a saved model would have."""
    weights = hub_config.from_hub(reference)
    size = weights.framing.get("image_size", 224)
    config = model_settings.settle(Config(pretrained=reference, image_size=size))
    if not (classes := torch_weights.count_classes(weights.file)):
        raise UsageError(
            f"{reference} has no classifier. Train one: kcv-train train --pretrained {reference} "
            "--data PATH."
        )
    names = _imagenet_names() if weights.class_names == heads.IMAGENET else weights.class_names
    numbers = tuple(map(str, range(classes)))
    names = names if names and len(names) == classes else numbers
    # The columns are matched by name where they can be, and names may be numerals in any order.
    own = weights.class_names or ()
    model = create(config, own if len(own) == len(set(own)) == classes else numbers, False)
    # ImageNet has two classes called "crane".
    unique = [f"{name} ({i})" if name in names[:i] else name for i, name in enumerate(names)]
    framing = {name: getattr(config, name) for name in FRAMING}
    return model, {"class_names": unique, "multi_label": False, "metrics": {}, **framing}


def _imagenet_names() -> tuple[str, ...] | None:
    try:
        return hub_config.class_names(str(hub.fetch(_IMAGENET_NAMES, "config.json")))
    except UsageError:
        return None


def _start(config: Config, images: KerasTensor, classes: int) -> Start:
    name, kwargs = str(config.model_name), config.model_kwargs
    weights = pretrained.find(config.pretrained, name)
    if isinstance(weights, Published):
        return _from_published(weights, config, images, classes)
    if weights and weights.model_name:
        return _from_saved(weights, config, images, classes)
    usual, trained = config.pretrained is True, Trained()
    if name.startswith(weights_index.KERAS_HUB):
        scaled, classifier = keras_cv_hub.keras_hub_classifier(name, images, usual, kwargs)
        logits, trained = owns.classifier(classifier, scaled, classes)
        trained = trained if usual else Trained()
    elif usual and name in weights_index.KERAS_CV_WEIGHTS:
        logits = registry.apply(name, images, classes, kwargs, pretrained=True)
    else:
        logits = registry.apply(name, images, classes, kwargs)
        if usual:
            trained = _from_applications(config, images, logits)
    if weights:
        head = keras_weights.load(images, logits, weights.file, _misfit(config))
        is_imagenet = len(head) == 1 and len(head[0][1]) == len(heads.IMAGENET)
        trained = Trained(head, heads.IMAGENET if is_imagenet else None)
    return logits, trained


def _misfit(config: Config) -> str:
    return f"{config.pretrained} does not fit {config.model_name}"


def _from_applications(config: Config, images: KerasTensor, logits: KerasTensor) -> Trained:
    name, size = str(config.model_name), config.image_size
    top = not config.flatten_features and (size == (224, 224) or not name.startswith("VGG"))
    donor = applications.with_imagenet_weights(name, size, config.model_kwargs, top)
    values = keras_weights.values_of(donor.layers)
    head = keras_weights.load(images, logits, values, f"Keras's weights do not fit {name}")
    return Trained(head, heads.IMAGENET)


def _from_published(weights: Published, config: Config, images: KerasTensor, classes: int) -> Start:
    name = str(config.model_name)
    if name not in weights_index.HUB_WEIGHTS:
        raise UsageError(
            f"{_misfit(config)}: safetensors files load into our ResNets, ViTs and DINOv2 only."
        )
    ours = {**weights.options, "initializer": "zeros"} if name in vit.SHAPES else {}
    logits = registry.apply(name, images, classes, config.model_kwargs, **ours)
    backbone = keras.Model(images, graph.before(logits), name=name)
    if weights.normalisation:
        scaling = backbone.get_layer("normalised")
        scaling.scale, scaling.offset = common.standardising(*weights.normalisation)
    return logits, Trained(torch_weights.load(backbone, weights.file), weights.class_names)


def _from_saved(weights: KerasFile, config: Config, images: KerasTensor, classes: int) -> Start:
    try:
        saved = keras.saving.load_model(weights.file, compile=False)
    except Exception as error:
        raise UsageError(
            f"{weights.file} cannot be loaded ({graph.cause(error)}). If it has layers of your "
            "own, import them first."
        ) from None
    for layer in saved._flatten_layers():
        layer.trainable = True  # What the earlier run froze is no concern of this one.
    graph.adopt_precision(saved)
    old = saved.get_layer("logits")
    trained = Trained(keras_weights.values_of(heads.layers_of(saved)), weights.class_names)
    features, rate = heads.bare(old.output)
    backbone = keras.Model(saved.inputs[0], features, name=saved.name)
    if config.model_kwargs:
        logits = registry.apply(str(config.model_name), images, classes, config.model_kwargs)
        keras_weights.load(
            images, logits, keras_weights.values_of(backbone.layers), _misfit(config)
        )
        _copy_scaling(backbone, keras.Model(images, logits))
        return logits, trained
    with graph.resizing(backbone, config.image_size):
        x = graph.replay(backbone, images)
    if len(x.shape) > 2:
        was_flattened = any(layer.name == "head_flatten" for layer in saved.layers)
        pool = keras.layers.GlobalAveragePooling2D if was_flattened else keras.layers.Flatten
        x = pool(name="head_pool")(x)
    x = keras.layers.Dropout(rate, name="head_dropout")(x) if rate else x
    return common.logits(x, classes, old.kernel_initializer, old.kernel_regularizer), trained


def _copy_scaling(source: keras.Model, target: keras.Model) -> None:
    for layer in source.layers:
        if layer.name == "normalised":
            twin = target.get_layer(layer.name)
            twin.scale, twin.offset = layer.scale, layer.offset
