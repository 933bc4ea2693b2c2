"""ResNet v1b, its `d` and wide forms and ResNeXt, laid out so that timm's weights fit."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from keras import KerasTensor, layers

from kcv_train.models.architectures import common
from kcv_train.models.architectures.convolutions import conv, default_initializer, norm
from kcv_train.models.family import Architecture, Family, TorchCheckpoints


@dataclasses.dataclass(frozen=True)
class Layout:
    """How many blocks each stage has, and of what kind.

    Attributes:
        inner: The width inside the first stage's bottlenecks, or None for basic blocks.
        groups: Of a bottleneck's 3x3 convolution.
        d: The stem is three 3x3 convolutions, and a shortcut pools before it projects.
    """

    depths: tuple[int, ...]
    inner: int | None = 64
    groups: int = 1
    d: bool = False


def _conv_relu(
    x: KerasTensor, filters: int, size: int, stride: int, name: str, number: int, groups: int = 1
) -> KerasTensor:
    x = norm(conv(x, filters, size, stride, f"{name}_conv{number}", groups), f"{name}_bn{number}")
    return layers.ReLU(name=f"{name}_relu{number}")(x)


def _branch(
    x: KerasTensor, layout: Layout, stage: int, stride: int, name: str, zero_gamma: bool
) -> KerasTensor:
    if layout.inner is None:
        x = _conv_relu(x, 64 << stage, 3, stride, name, 1)
        return norm(conv(x, 64 << stage, 3, 1, f"{name}_conv2"), f"{name}_bn2", zero_gamma)
    x = _conv_relu(x, layout.inner << stage, 1, 1, name, 1)
    x = _conv_relu(x, layout.inner << stage, 3, stride, name, 2, layout.groups)
    return norm(conv(x, 256 << stage, 1, 1, f"{name}_conv3"), f"{name}_bn3", zero_gamma)


def _shortcut(x: KerasTensor, layout: Layout, filters: int, stride: int, name: str) -> KerasTensor:
    if stride == 1 and x.shape[-1] == filters:
        return x
    if not layout.d:
        return norm(conv(x, filters, 1, stride, f"{name}_0"), f"{name}_1")
    if stride > 1:
        x = layers.AveragePooling2D(stride, padding="same", name=f"{name}_0")(x)
    return norm(conv(x, filters, 1, 1, f"{name}_1"), f"{name}_2")


def _stem(x: KerasTensor, layout: Layout) -> KerasTensor:
    if layout.d:
        for number, stride in ((0, 2), (3, 1)):
            x = norm(conv(x, 32, 3, stride, f"conv1_{number}"), f"conv1_{number + 1}")
            x = layers.ReLU(name=f"conv1_{number + 2}")(x)
        x = conv(x, 64, 3, 1, "conv1_6")
    else:
        x = conv(x, 64, 7, 2, "conv1")
    x = layers.ReLU(name="relu")(norm(x, "bn1"))
    x = layers.ZeroPadding2D(1, name="maxpool_pad")(x)  # No value is below zero after the ReLU.
    return layers.MaxPooling2D(3, strides=2, name="maxpool")(x)


def _apply(
    layout: Layout,
    images: KerasTensor,
    num_classes: int,
    zero_last_gamma: bool = False,
    stochastic_depth: float = 0.0,
) -> KerasTensor:
    """`zero_last_gamma` initialises every block to pass on only its shortcut."""
    if not isinstance(zero_last_gamma, bool):
        raise TypeError("`zero_last_gamma` must be True or False")
    drops = iter(common.drop_rates(stochastic_depth, sum(layout.depths)))
    x = _stem(common.imagenet_scaling(images), layout)
    for stage, depth in enumerate(layout.depths):
        for block in range(depth):
            stride = 2 if stage > 0 and block == 0 else 1
            name = f"layer{stage + 1}_{block}"
            y = _branch(x, layout, stage, stride, name, zero_last_gamma)
            y = common.drop_path(y, next(drops), f"{name}_drop")
            x = _shortcut(x, layout, y.shape[-1], stride, f"{name}_downsample")
            x = layers.ReLU(name=f"{name}_out")(layers.Add(name=f"{name}_add")([x, y]))
    x = layers.GlobalAveragePooling2D(name="avgpool")(x)
    return common.logits(x, num_classes, default_initializer())


_18, _50, _101, _152 = (2, 2, 2, 2), (3, 4, 6, 3), (3, 4, 23, 3), (3, 8, 36, 3)

#: Each layout, and the tag of its usual weights. Keras has the plain names of those with "v1b".
LAYOUTS = {
    "ResNet18": (Layout(_18, None), "a1_in1k"),
    "ResNet34": (Layout(_50, None), "a1_in1k"),
    "ResNet50_v1b": (Layout(_50), "a1_in1k"),
    "ResNet101_v1b": (Layout(_101), "a1_in1k"),
    "ResNet152_v1b": (Layout(_152), "a1_in1k"),
    "ResNet18d": (Layout(_18, None, d=True), "ra2_in1k"),
    "ResNet26d": (Layout(_18, d=True), "bt_in1k"),
    "ResNet34d": (Layout(_50, None, d=True), "ra2_in1k"),
    "ResNet50d": (Layout(_50, d=True), "ra2_in1k"),
    "ResNet101d": (Layout(_101, d=True), "ra2_in1k"),
    "ResNet152d": (Layout(_152, d=True), "ra2_in1k"),
    "Wide_ResNet50_2": (Layout(_50, 128), "racm_in1k"),
    "Wide_ResNet101_2": (Layout(_101, 128), "tv_in1k"),
    "ResNeXt50_32x4d": (Layout(_50, 128, 32), "a1h_in1k"),
    "ResNeXt50d_32x4d": (Layout(_50, 128, 32, d=True), "bt_in1k"),
    "ResNeXt101_32x8d": (Layout(_101, 256, 32), "tv_in1k"),
    "ResNeXt101_64x4d": (Layout(_101, 256, 64), "c1_in1k"),
}


def _from_transformers(config: Mapping[str, Any]) -> tuple[str, dict[str, Any]] | None:
    if config.get("model_type") != "resnet" or config.get("hidden_act", "relu") != "relu":
        return None
    if config.get("downsample_in_first_stage") or config.get("downsample_in_bottleneck"):
        return None
    inner = 64 if config.get("layer_type") == "bottleneck" else None
    layout = Layout(tuple(config["depths"]), inner)
    return next(((name, {}) for name, (ours, _) in LAYOUTS.items() if ours == layout), None)


FAMILY = Family(
    "ResNet and ResNeXt",
    {
        name: Architecture(
            functools.partial(_apply, layout),
            ("zero_last_gamma", "stochastic_depth"),
            weights=f"hf://timm/{name.lower().removesuffix('_v1b')}.{tag}",
        )
        for name, (layout, tag) in LAYOUTS.items()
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
