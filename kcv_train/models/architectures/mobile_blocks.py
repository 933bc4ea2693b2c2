"""Builds MobileNets and EfficientNets from tables of blocks, with timm's layer names."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

from keras import KerasTensor, layers

from kcv_train.models.architectures import common, convolutions
from kcv_train.models.family import Architecture

BLOCK_PATTERN = r"blocks_\d+_\d+"


@dataclasses.dataclass(frozen=True)
class Block:
    """One or more like blocks, of which only the first has the stride.

    Attributes:
        branch: One of this module's functions, from `plain` to `universal`.
        size: Of the main kernel. In a universal block, 0 leaves it out.
        expansion: The width inside the block, as a multiple of its input's.
        excites: Whether it has squeeze-and-excitation.
        activation: Replaces the network's.
        first_size: Of a universal block's depthwise kernel before the expansion.
    """

    branch: Callable[["Layers", KerasTensor], KerasTensor]
    filters: int
    size: int = 3
    stride: int = 1
    expansion: float = 1
    repeats: int = 1
    excites: bool = False
    activation: str | None = None
    first_size: int = 0
    shortcut: bool = True


@dataclasses.dataclass(frozen=True)
class Network:
    """A stem, stages of blocks, and a head of `features` channels.

    Attributes:
        head: "efficientnet" widens before it pools; "v3" after; "v4" after, with BatchNorm.
        width, depth: Multiply each block's filters and repeats.
        least_kept: A width is rounded up if rounding would keep less than this fraction of it.
        from_tensorflow: It has TensorFlow's padding and BatchNorm epsilon.
    """

    stages: Sequence[Sequence[Block]]
    stem: int
    features: int
    activation: str
    head: str
    width: float = 1
    depth: float = 1
    least_kept: float = 0.9
    from_tensorflow: bool = False
    scaling: Callable[[KerasTensor], KerasTensor] = common.imagenet_scaling


def ported(network: Network, symmetric: bool = True) -> Network:
    """Returns timm's `tf_` form of a network. `symmetric` ones take pixels from -1 to 1."""
    scaling = common.symmetric_scaling if symmetric else common.imagenet_scaling
    return dataclasses.replace(network, from_tensorflow=True, scaling=scaling)


def rounded(channels: float, least_kept: float = 0.9) -> int:
    """Returns the nearest multiple of 8."""
    nearest = max(8, int(channels + 4) // 8 * 8)
    return nearest + 8 if nearest < least_kept * channels else nearest


@dataclasses.dataclass(frozen=True)
class Layers:
    """Makes the layers of one block, whose names start with `prefix`."""

    network: Network
    block: Block
    prefix: str

    def conv(
        self,
        x: KerasTensor,
        names: tuple[str, str],
        filters: int | None,
        size: int = 1,
        stride: int = 1,
        linear: bool = False,
    ) -> KerasTensor:
        """A convolution and its BatchNorm, under these `names`, and the activation."""
        conv, norm = (self.prefix + name for name in names)
        is_port = self.network.from_tensorflow
        x = convolutions.conv(x, filters, size, stride, conv, same=is_port)
        x = convolutions.norm(x, norm, epsilon=1e-3 if is_port else 1e-5)
        activation = self.block.activation or self.network.activation
        return x if linear else layers.Activation(activation, name=f"{norm}_act")(x)

    def expanded(self, x: KerasTensor) -> int:
        return rounded(x.shape[-1] * self.block.expansion)

    def excited(self, x: KerasTensor, block_input: KerasTensor) -> KerasTensor:
        if not self.block.excites:
            return x
        if self.network.head == "v3":
            narrow, inner, gate = rounded(x.shape[-1] / 4), "relu", "hard_sigmoid"
        else:
            narrow, inner, gate = round(block_input.shape[-1] / 4), "silu", "sigmoid"
        name = f"{self.prefix}se"
        y = layers.GlobalAveragePooling2D(keepdims=True, name=f"{name}_pool")(x)
        y = layers.Conv2D(narrow, 1, activation=inner, name=f"{name}_conv_reduce")(y)
        y = layers.Conv2D(x.shape[-1], 1, activation=gate, name=f"{name}_conv_expand")(y)
        return layers.Multiply(name=f"{name}_gate")([x, y])


def plain(make: Layers, x: KerasTensor) -> KerasTensor:
    block = make.block
    return make.conv(x, ("conv", "bn1"), block.filters, block.size, block.stride)


def separable(make: Layers, x: KerasTensor) -> KerasTensor:
    y = make.conv(x, ("conv_dw", "bn1"), None, make.block.size, make.block.stride)
    return make.conv(make.excited(y, x), ("conv_pw", "bn2"), make.block.filters, linear=True)


def inverted(make: Layers, x: KerasTensor) -> KerasTensor:
    y = make.conv(x, ("conv_pw", "bn1"), make.expanded(x))
    y = make.conv(y, ("conv_dw", "bn2"), None, make.block.size, make.block.stride)
    return make.conv(make.excited(y, x), ("conv_pwl", "bn3"), make.block.filters, linear=True)


def fused(make: Layers, x: KerasTensor) -> KerasTensor:
    y = make.conv(x, ("conv_exp", "bn1"), make.expanded(x), make.block.size, make.block.stride)
    return make.conv(y, ("conv_pwl", "bn2"), make.block.filters, linear=True)


def universal(make: Layers, x: KerasTensor) -> KerasTensor:
    block = make.block
    if block.first_size:
        x = make.conv(x, ("dw_start_conv", "dw_start_bn"), None, block.first_size, linear=True)
    x = make.conv(x, ("pw_exp_conv", "pw_exp_bn"), make.expanded(x))
    if block.size:
        x = make.conv(x, ("dw_mid_conv", "dw_mid_bn"), None, block.size, block.stride)
    return make.conv(x, ("pw_proj_conv", "pw_proj_bn"), block.filters, linear=True)


def _unrolled(network: Network) -> dict[str, Block]:
    """Returns each single block, at the network's width, by the start of its layers' names."""
    found: dict[str, Block] = {}
    for number, stage in enumerate(network.stages):
        blocks = [
            dataclasses.replace(
                block,
                filters=rounded(block.filters * network.width, network.least_kept),
                stride=1 if repeat else block.stride,
            )
            for block in stage
            for repeat in range(math.ceil(block.repeats * network.depth))
        ]
        found |= {f"blocks_{number}_{index}_": block for index, block in enumerate(blocks)}
    return found


def _head(make: Layers, x: KerasTensor) -> KerasTensor:
    network = make.network
    if network.head == "efficientnet":
        x = make.conv(x, ("conv_head", "bn2"), network.features)
        return layers.GlobalAveragePooling2D(name="global_pool")(x)
    x = layers.GlobalAveragePooling2D(keepdims=True, name="global_pool")(x)
    if network.head == "v4":
        x = make.conv(x, ("conv_head", "norm_head"), network.features)
    else:
        x = layers.Conv2D(network.features, 1, activation=network.activation, name="conv_head")(x)
    return layers.Flatten(name="features")(x)


def _apply(
    network: Network, images: KerasTensor, num_classes: int, stochastic_depth: float = 0.0
) -> KerasTensor:
    ends = Layers(network, Block(plain, network.stem), "")
    x = ends.conv(network.scaling(images), ("conv_stem", "bn1"), network.stem, 3, 2)
    blocks = _unrolled(network)
    drops = common.drop_rates(stochastic_depth, len(blocks))
    for (prefix, block), drop in zip(blocks.items(), drops, strict=True):
        y = block.branch(Layers(network, block, prefix), x)
        if block.shortcut and block.stride == 1 and block.filters == x.shape[-1]:
            y = layers.Add(name=f"{prefix}add")([x, common.drop_path(y, drop, f"{prefix}drop")])
        x = y
    return common.logits(_head(ends, x), num_classes, convolutions.default_initializer())


def architectures(rows: dict[str, tuple[Network, str]]) -> dict[str, Architecture]:
    """Each row has a network and the tag of its usual weights."""
    return {
        name: Architecture(
            functools.partial(_apply, network),
            ("stochastic_depth",),
            weights=f"hf://timm/{name.removeprefix('timm_')}.{tag}",
        )
        for name, (network, tag) in rows.items()
    }
