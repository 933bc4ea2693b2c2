"""timm's EfficientNet B0 to B4 and EfficientNetV2."""

import functools
from collections.abc import Sequence

from kcv_train.models.architectures import mobile_blocks
from kcv_train.models.architectures.mobile_blocks import Block, Network, ported, rounded
from kcv_train.models.family import Family, TorchCheckpoints

# Arguments: filters, kernel size, stride, expansion, repeats.
_plain = functools.partial(Block, mobile_blocks.plain)
_fused = functools.partial(Block, mobile_blocks.fused)
_inverted = functools.partial(Block, mobile_blocks.inverted, excites=True)

_V1 = (
    Block(mobile_blocks.separable, 16, excites=True),
    _inverted(24, 3, 2, 6, 2),
    _inverted(40, 5, 2, 6, 2),
    _inverted(80, 3, 2, 6, 3),
    _inverted(112, 5, 1, 6, 3),
    _inverted(192, 5, 2, 6, 4),
    _inverted(320, 3, 1, 6, 1),
)


def _v2(*stages: tuple[int, int]) -> list[Block]:
    """Each stage is its filters and its repeats."""
    kinds = (
        (_plain, 1, 1), (_fused, 2, 4), (_fused, 2, 4),
        (_inverted, 2, 4), (_inverted, 1, 6), (_inverted, 2, 6), (_inverted, 1, 6),
    )  # fmt: skip
    return [
        block(filters, 3, stride, expansion, repeats)
        for (block, stride, expansion), (filters, repeats) in zip(kinds, stages, strict=False)
    ]


_V2_B = _v2((16, 1), (32, 2), (48, 2), (96, 3), (112, 5), (192, 8))
_V2_S = _v2((24, 2), (48, 4), (64, 4), (128, 6), (160, 9), (256, 15))
_V2_M = _v2((24, 3), (48, 5), (80, 5), (160, 7), (176, 14), (304, 18), (512, 5))
_V2_L = _v2((32, 4), (64, 7), (96, 7), (192, 10), (224, 19), (384, 25), (640, 7))
_V2_RW_S = [_fused(24, 3, 1, 1, 2), *_V2_S[1:-1], _inverted(272, 3, 2, 6, 15)]


def _network(
    blocks: Sequence[Block], stem: int, width: float = 1, depth: float = 1, features: int = 1280
) -> Network:
    least_kept = 0 if blocks is _V2_B else 0.9
    stem, features = (rounded(channels * width, least_kept) for channels in (stem, features))
    stages = [[block] for block in blocks]
    return Network(stages, stem, features, "silu", "efficientnet", width, depth, least_kept)


#: The width and the depth of B0, B1 and so on.
_SCALES = ((1, 1), (1, 1.1), (1.1, 1.2), (1.2, 1.4), (1.4, 1.8))
_B = [_network(_V1, 32, *scale) for scale in _SCALES]
_TAGS = ("ra_in1k", "ft_in1k", "ra_in1k", "ra2_in1k", "ra2_in1k")

_ROWS = {
    **{f"timm_efficientnet_b{n}": (_B[n], tag) for n, tag in enumerate(_TAGS)},
    **{f"tf_efficientnet_b{n}": (ported(_B[n], symmetric=False), "ns_jft_in1k") for n in range(5)},
    **{
        f"tf_efficientnetv2_b{n}": (
            ported(_network(_V2_B, 32, *_SCALES[n]), symmetric=False),
            "in1k",
        )
        for n in range(4)
    },
    "tf_efficientnetv2_s": (ported(_network(_V2_S, 24)), "in21k_ft_in1k"),
    "tf_efficientnetv2_m": (ported(_network(_V2_M, 24)), "in21k_ft_in1k"),
    "tf_efficientnetv2_l": (ported(_network(_V2_L, 32)), "in21k_ft_in1k"),
    "efficientnetv2_rw_t": (_network(_V2_S, 24, 0.8, 0.9), "ra2_in1k"),
    "efficientnetv2_rw_s": (_network(_V2_RW_S, 24, features=1792), "ra2_in1k"),
}

FAMILY = Family(
    "EfficientNet and V2",
    mobile_blocks.architectures(_ROWS),
    block_pattern=mobile_blocks.BLOCK_PATTERN,
    torch=TorchCheckpoints(aliases={r"efficientnetb\d": r"timm\g<0>"}),
)
