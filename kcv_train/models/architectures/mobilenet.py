"""timm's MobileNetV3 and the convolutional MobileNetV4."""

import dataclasses
import functools
from collections.abc import Sequence

from kcv_train.models.architectures import common, mobile_blocks
from kcv_train.models.architectures.mobile_blocks import Block, Network, ported
from kcv_train.models.family import Family, TorchCheckpoints

# Arguments: filters, kernel size, stride, expansion, repeats.
_plain = functools.partial(Block, mobile_blocks.plain, shortcut=False)
_separable = functools.partial(Block, mobile_blocks.separable, activation="relu")
_fused = functools.partial(Block, mobile_blocks.fused)
_inverted = functools.partial(Block, mobile_blocks.inverted)
_with_relu = functools.partial(_inverted, activation="relu")
_excited = functools.partial(_inverted, excites=True)

_V3_SMALL = (
    [_separable(16, 3, 2, excites=True)],
    [_with_relu(24, 3, 2, 4.5), _with_relu(24, 3, 1, 3.67)],
    [_excited(40, 5, 2, 4), _excited(40, 5, 1, 6, 2)],
    [_excited(48, 5, 1, 3, 2)],
    [_excited(96, 5, 2, 6, 3)],
    [_plain(576, 1)],
)
_V3_LARGE = (
    [_separable(16)],
    [_with_relu(24, 3, 2, 4), _with_relu(24, 3, 1, 3)],
    [_with_relu(40, 5, 2, 3, 3, excites=True)],
    [_inverted(80, 3, 2, 6), _inverted(80, 3, 1, 2.5), _inverted(80, 3, 1, 2.3, 2)],
    [_excited(112, 3, 1, 6, 2)],
    [_excited(160, 5, 2, 6, 3)],
    [_plain(960, 1)],
)


def _universal(filters: int, *blocks: tuple[int, int, int]) -> list[Block]:
    """A stage that halves the size. Each block is its two kernel sizes and its expansion."""
    return [
        Block(mobile_blocks.universal, filters, size, 1 if at else 2, expansion, first_size=first)
        for at, (first, size, expansion) in enumerate(blocks)
    ]


_V4_SMALL = (
    [_plain(32, 3, 2), _plain(32, 1)],
    [_plain(96, 3, 2), _plain(64, 1)],
    _universal(96, (5, 5, 3), *[(0, 3, 2)] * 4, (3, 0, 4)),
    _universal(128, (3, 3, 6), (5, 5, 4), (0, 5, 4), (0, 5, 3), (0, 3, 4), (0, 3, 4)),
    [_plain(960, 1)],
)
_V4_MEDIUM = (
    [_fused(48, 3, 2, 4)],
    _universal(80, (3, 5, 4), (3, 3, 2)),
    _universal(160, (3, 5, 6), *[(3, 3, 4)] * 2, (3, 5, 4), (3, 3, 4), (3, 0, 4), (0, 0, 2),
               (3, 0, 4)),
    _universal(256, (5, 5, 6), (5, 5, 4), *[(3, 5, 4)] * 2, (0, 0, 4), (3, 0, 4), (3, 5, 2),
               (5, 5, 4), *[(0, 0, 4)] * 2, (5, 0, 2)),
    [_plain(960, 1)],
)  # fmt: skip
_V4_LARGE = (
    [_fused(48, 3, 2, 4)],
    _universal(96, (3, 5, 4), (3, 3, 4)),
    _universal(192, (3, 5, 4), *[(3, 3, 4)] * 3, (3, 5, 4), *[(5, 3, 4)] * 5, (3, 0, 4)),
    _universal(512, *[(5, 5, 4)] * 4, (5, 0, 4), (5, 3, 4), *[(5, 0, 4)] * 2, (5, 3, 4), (5, 5, 4),
               *[(5, 0, 4)] * 3),
    [_plain(960, 1)],
)  # fmt: skip


def _v3(stages: Sequence[Sequence[Block]], width: float = 1) -> Network:
    features = 1024 if stages is _V3_SMALL else 1280
    return Network(stages, 16, features, "hard_swish", "v3", width)


def _v4(stages: Sequence[Sequence[Block]], stem: int = 32, width: float = 1) -> Network:
    return Network(stages, stem, 1280, "relu", "v4", width)


_ROWS = {
    "mobilenetv3_small_050": (_v3(_V3_SMALL, 0.5), "lamb_in1k"),
    "mobilenetv3_small_075": (_v3(_V3_SMALL, 0.75), "lamb_in1k"),
    "mobilenetv3_small_100": (_v3(_V3_SMALL), "lamb_in1k"),
    "mobilenetv3_large_100": (_v3(_V3_LARGE), "ra_in1k"),
    "tf_mobilenetv3_small_075": (ported(_v3(_V3_SMALL, 0.75)), "in1k"),
    "tf_mobilenetv3_small_100": (ported(_v3(_V3_SMALL)), "in1k"),
    "tf_mobilenetv3_large_075": (ported(_v3(_V3_LARGE, 0.75)), "in1k"),
    "tf_mobilenetv3_large_100": (ported(_v3(_V3_LARGE)), "in1k"),
    "mobilenetv4_conv_small_050": (
        dataclasses.replace(_v4(_V4_SMALL, width=0.5), scaling=common.symmetric_scaling),
        "e3000_r224_in1k",
    ),
    "mobilenetv4_conv_small": (_v4(_V4_SMALL), "e2400_r224_in1k"),
    "mobilenetv4_conv_medium": (_v4(_V4_MEDIUM), "e500_r256_in1k"),
    "mobilenetv4_conv_large": (_v4(_V4_LARGE, stem=24), "e600_r384_in1k"),
}

FAMILY = Family(
    "MobileNetV3 and V4",
    mobile_blocks.architectures(_ROWS),
    block_pattern=mobile_blocks.BLOCK_PATTERN,
    torch=TorchCheckpoints(),
)
