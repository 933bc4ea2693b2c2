"""timm's ConvNeXt."""

import functools

import keras
from keras import KerasTensor, layers

from kcv_train.models.architectures import common
from kcv_train.models.architectures.vit_layers import LayerScale
from kcv_train.models.family import Architecture, Family, TorchCheckpoints

_STRIDE = 32


def _normal() -> keras.Initializer:
    return keras.initializers.TruncatedNormal(stddev=0.02)


def _norm(x: KerasTensor, name: str) -> KerasTensor:
    return layers.LayerNormalization(epsilon=1e-6, name=name)(x)


def _block(x: KerasTensor, name: str, drop: float) -> KerasTensor:
    width = x.shape[-1]
    y = layers.DepthwiseConv2D(
        7, padding="same", depthwise_initializer=_normal(), name=f"{name}_conv_dw"
    )(x)
    y = _norm(y, f"{name}_norm")
    y = layers.Dense(4 * width, "gelu", kernel_initializer=_normal(), name=f"{name}_mlp_fc1")(y)
    y = layers.Dense(width, kernel_initializer=_normal(), name=f"{name}_mlp_fc2")(y)
    y = common.drop_path(LayerScale(name=f"{name}_ls")(y), drop, f"{name}_drop")
    return layers.Add(name=f"{name}_add")([x, y])


def _apply(
    width: int,
    depths: tuple[int, ...],
    images: KerasTensor,
    num_classes: int,
    stochastic_depth: float = 0.0,
) -> KerasTensor:
    if min(images.shape[1:3]) < _STRIDE:
        raise ValueError(f"Input size must be at least {_STRIDE}x{_STRIDE}")
    drops = iter(common.drop_rates(stochastic_depth, sum(depths)))
    x = common.imagenet_scaling(images)
    x = _norm(layers.Conv2D(width, 4, 4, kernel_initializer=_normal(), name="stem_0")(x), "stem_1")
    for stage, depth in enumerate(depths):
        if stage:
            name = f"stages_{stage}_downsample"
            halve = layers.Conv2D(
                width << stage, 2, 2, kernel_initializer=_normal(), name=f"{name}_1"
            )
            x = halve(_norm(x, f"{name}_0"))
        for block in range(depth):
            x = _block(x, f"stages_{stage}_blocks_{block}", next(drops))
    x = _norm(layers.GlobalAveragePooling2D(name="global_pool")(x), "head_norm")
    return common.logits(x, num_classes, _normal())


#: The first stage's width, each stage's depth, and the tag of the usual weights.
_ROWS = {
    "convnext_atto": (40, (2, 2, 6, 2), "d2_in1k"),
    "convnext_femto": (48, (2, 2, 6, 2), "d1_in1k"),
    "convnext_pico": (64, (2, 2, 6, 2), "d1_in1k"),
    "convnext_nano": (80, (2, 2, 8, 2), "in12k_ft_in1k"),
    "timm_convnext_tiny": (96, (3, 3, 9, 3), "in12k_ft_in1k"),
    "timm_convnext_small": (96, (3, 3, 27, 3), "in12k_ft_in1k"),
    "timm_convnext_base": (128, (3, 3, 27, 3), "fb_in22k_ft_in1k"),
    "timm_convnext_large": (192, (3, 3, 27, 3), "fb_in22k_ft_in1k"),
}

FAMILY = Family(
    "ConvNeXt",
    {
        name: Architecture(
            functools.partial(_apply, width, depths),
            ("stochastic_depth",),
            weights=f"hf://timm/{name.removeprefix('timm_')}.{tag}",
        )
        for name, (width, depths, tag) in _ROWS.items()
    },
    block_pattern=r"stages_\d+_(blocks_\d+|downsample)",
    torch=TorchCheckpoints(
        renames=((r"\.gamma$", ".ls.weight"),),
        aliases={r"convnext(?:tiny|small|base|large)": r"timm\g<0>"},
    ),
)
