"""YOLOv5's classifiers, written from a description of their layers."""

import functools
import math

from keras import KerasTensor, layers

from kcv_train.models.architectures import common
from kcv_train.models.architectures.convolutions import default_initializer
from kcv_train.models.family import Architecture, Family

#: Depth and width multipliers.
_SIZES = {"n": (0.33, 0.25), "s": (0.33, 0.5), "m": (0.67, 0.75), "l": (1, 1), "x": (1.33, 1.25)}
#: Channels and bottlenecks of each stage, before scaling.
_STAGES = ((128, 3), (256, 6), (512, 9), (1024, 3))


def _unit(x: KerasTensor, filters: int, size: int, stride: int, name: str) -> KerasTensor:
    if stride > 1:
        x = layers.ZeroPadding2D((size - 1) // 2, name=f"{name}_pad")(x)
    x = layers.Conv2D(
        filters,
        size,
        strides=stride,
        padding="same" if stride == 1 else "valid",
        use_bias=False,
        kernel_initializer=default_initializer(),
        name=f"{name}_conv",
    )(x)
    x = layers.BatchNormalization(momentum=0.97, epsilon=1e-3, name=f"{name}_bn")(x)
    return layers.Activation("silu", name=f"{name}_silu")(x)


def _c3(x: KerasTensor, bottlenecks: int, name: str) -> KerasTensor:
    half = x.shape[-1] // 2
    y = _unit(x, half, 1, 1, f"{name}_main")
    for index in range(bottlenecks):
        z = _unit(_unit(y, half, 1, 1, f"{name}_{index}a"), half, 3, 1, f"{name}_{index}b")
        y = layers.Add(name=f"{name}_{index}_add")([y, z])
    x = layers.Concatenate(name=f"{name}_join")([y, _unit(x, half, 1, 1, f"{name}_side")])
    return _unit(x, 2 * half, 1, 1, f"{name}_merge")


def _apply(
    depth: float, width: float, images: KerasTensor, num_classes: int, cutoff: int = 10
) -> KerasTensor:
    if type(cutoff) is not int or not 1 <= cutoff <= 10:
        raise ValueError("`cutoff` counts the backbone layers kept, from 1 to 9; 10 also keeps all")

    def scaled(channels: int) -> int:
        return 8 * math.ceil(channels * width / 8)

    x = _unit(common.imagenet_scaling(images), scaled(64), 6, 2, "block_0")
    for index in range(1, min(cutoff, 9)):
        channels, bottlenecks = _STAGES[(index - 1) // 2]
        if index % 2:
            x = _unit(x, scaled(channels), 3, 2, f"block_{index}")
        else:
            x = _c3(x, max(round(bottlenecks * depth), 1), f"block_{index}")
    x = layers.GlobalAveragePooling2D(name="features")(_unit(x, 1280, 1, 1, "top"))
    return common.logits(x, num_classes, default_initializer())


FAMILY = Family(
    "YOLOv5 classifiers",
    {
        f"yolov5{size}-cls": Architecture(functools.partial(_apply, *scales), ("cutoff",))
        for size, scales in _SIZES.items()
    },
    block_pattern=r"block_\d+(?=_)",
)
