"""ResNet v1b, laid out like torchvision's and timm's so that their weights fit."""

import functools
from collections.abc import Mapping
from typing import Any

import keras
from keras import KerasTensor, layers

from kcv_train.models.architectures import common
from kcv_train.models.family import Architecture, Family, TorchCheckpoints


def _conv(x: KerasTensor, filters: int, size: int, stride: int, name: str) -> KerasTensor:
    # With a stride, "same" would pad the bottom and right more than the top and left.
    if stride > 1 and size > 1:
        x = layers.ZeroPadding2D(size // 2, name=f"{name}_pad")(x)
    return layers.Conv2D(
        filters,
        size,
        strides=stride,
        padding="same" if stride == 1 else "valid",
        use_bias=False,
        kernel_initializer=keras.initializers.VarianceScaling(2.0, "fan_out", "untruncated_normal"),
        name=name,
    )(x)


def _norm(x: KerasTensor, name: str, zero_gamma: bool = False) -> KerasTensor:
    return layers.BatchNormalization(
        momentum=0.9, epsilon=1e-5, gamma_initializer="zeros" if zero_gamma else "ones", name=name
    )(x)


def _basic(x: KerasTensor, width: int, stride: int, name: str, zero_gamma: bool) -> KerasTensor:
    x = _norm(_conv(x, width, 3, stride, f"{name}_conv1"), f"{name}_bn1")
    x = layers.ReLU(name=f"{name}_relu1")(x)
    return _norm(_conv(x, width, 3, 1, f"{name}_conv2"), f"{name}_bn2", zero_gamma)


def _bottleneck(
    x: KerasTensor, width: int, stride: int, name: str, zero_gamma: bool
) -> KerasTensor:
    x = _norm(_conv(x, width, 1, 1, f"{name}_conv1"), f"{name}_bn1")
    x = layers.ReLU(name=f"{name}_relu1")(x)
    x = _norm(_conv(x, width, 3, stride, f"{name}_conv2"), f"{name}_bn2")
    x = layers.ReLU(name=f"{name}_relu2")(x)
    return _norm(_conv(x, 4 * width, 1, 1, f"{name}_conv3"), f"{name}_bn3", zero_gamma)


def _merge(x: KerasTensor, residual: KerasTensor, stride: int, name: str) -> KerasTensor:
    if stride > 1 or x.shape[-1] != residual.shape[-1]:
        x = _conv(x, residual.shape[-1], 1, stride, f"{name}_downsample_0")
        x = _norm(x, f"{name}_downsample_1")
    return layers.ReLU(name=f"{name}_out")(layers.Add(name=f"{name}_add")([x, residual]))


def _apply(
    bottleneck: bool,
    depths: tuple[int, ...],
    images: KerasTensor,
    num_classes: int,
    zero_last_gamma: bool = False,
    stochastic_depth: float = 0.0,
) -> KerasTensor:
    """`zero_last_gamma` initialises every block to pass on only its shortcut."""
    if not isinstance(zero_last_gamma, bool):
        raise TypeError("`zero_last_gamma` must be True or False")
    branch = _bottleneck if bottleneck else _basic
    drops = iter(common.drop_rates(stochastic_depth, sum(depths)))
    x = _norm(_conv(common.imagenet_scaling(images), 64, 7, 2, "conv1"), "bn1")
    x = layers.ReLU(name="relu")(x)
    x = layers.ZeroPadding2D(1, name="maxpool_pad")(x)  # No value is below zero after the ReLU.
    x = layers.MaxPooling2D(3, strides=2, name="maxpool")(x)
    for stage, depth in enumerate(depths):
        for block in range(depth):
            stride = 2 if stage > 0 and block == 0 else 1
            name = f"layer{stage + 1}_{block}"
            residual = branch(x, 64 << stage, stride, name, zero_last_gamma)
            x = _merge(x, common.drop_path(residual, next(drops), f"{name}_drop"), stride, name)
    x = layers.GlobalAveragePooling2D(name="avgpool")(x)
    return common.logits(
        x, num_classes, keras.initializers.VarianceScaling(1 / 3, "fan_in", "uniform")
    )


#: Whether the blocks are bottlenecks, and how many each stage has. Keras has the plain names of
#: the larger three.
LAYOUTS = {
    "ResNet18": (False, (2, 2, 2, 2)),
    "ResNet34": (False, (3, 4, 6, 3)),
    "ResNet50_v1b": (True, (3, 4, 6, 3)),
    "ResNet101_v1b": (True, (3, 4, 23, 3)),
    "ResNet152_v1b": (True, (3, 8, 36, 3)),
}


def _from_transformers(config: Mapping[str, Any]) -> tuple[str, dict[str, Any]] | None:
    if config.get("model_type") != "resnet" or config.get("hidden_act", "relu") != "relu":
        return None
    if config.get("downsample_in_first_stage") or config.get("downsample_in_bottleneck"):
        return None
    layout = config.get("layer_type") == "bottleneck", tuple(config["depths"])
    return next(((name, {}) for name, ours in LAYOUTS.items() if ours == layout), None)


FAMILY = Family(
    "ResNet v1b",
    {
        name: Architecture(
            functools.partial(_apply, *layout),
            ("zero_last_gamma", "stochastic_depth"),
            weights=f"hf://timm/{name.lower().removesuffix('_v1b')}.a1_in1k",
        )
        for name, layout in LAYOUTS.items()
    },
    aliases={r"(resnet(?:18|34))v1b": r"\1"},
    block_pattern=r"layer\d+_\d+",
    torch=TorchCheckpoints(
        _from_transformers,
        renames=(
            (r"^resnet\.", ""),
            (r"^embedder\.embedder\.convolution", "conv1"),
            (r"^embedder\.embedder\.normalization", "bn1"),
            (r"^encoder\.stages\.(\d)\.layers", lambda m: f"layer{int(m[1]) + 1}"),
            (r"\.layer\.(\d)\.convolution", lambda m: f".conv{int(m[1]) + 1}"),
            (r"\.layer\.(\d)\.normalization", lambda m: f".bn{int(m[1]) + 1}"),
            (r"shortcut\.convolution", "downsample.0"),
            (r"shortcut\.normalization", "downsample.1"),
        ),
        aliases={r"resnet(?:50|101|152)": r"\g<0>v1b"},
    ),
)
