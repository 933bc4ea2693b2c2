"""Vision transformers, with timm's layer names, and DINOv2's variant of them."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from keras import KerasTensor, layers

from kcv_train.models.architectures import common
from kcv_train.models.architectures.vit_layers import Attention, LayerScale, TokenPooling, Tokens
from kcv_train.models.family import Architecture, Family, TorchCheckpoints

DEPTH = 12


@dataclasses.dataclass(frozen=True)
class Shape:
    width: int
    heads: int
    patch: int
    dino: bool = False


SHAPES = {
    "ViT_Ti16": Shape(192, 3, 16),
    "ViT_S16": Shape(384, 6, 16),
    "ViT_B16": Shape(768, 12, 16),
    "DINOv2_S14": Shape(384, 6, 14, dino=True),
    "DINOv2_B14": Shape(768, 12, 14, dino=True),
}


def _block(
    x: KerasTensor, shape: Shape, name: str, drop: float, epsilon: float, initializer: str
) -> KerasTensor:
    def dense(y: KerasTensor, times: int, part: str, activation: str | None = None) -> KerasTensor:
        units = times * shape.width
        return layers.Dense(units, activation, kernel_initializer=initializer, name=name + part)(y)

    def add(x: KerasTensor, y: KerasTensor, half: int) -> KerasTensor:
        y = LayerScale(name=f"{name}_ls{half}")(y) if shape.dino else y
        y = common.drop_path(y, drop, f"{name}_drop{half}")
        return layers.Add(name=f"{name}_add{half}")([x, y])

    y = layers.LayerNormalization(epsilon=epsilon, name=f"{name}_norm1")(x)
    y = Attention(shape.heads, name=f"{name}_attn")(dense(y, 3, "_attn_qkv"))
    x = add(x, dense(y, 1, "_attn_proj"), 1)
    y = layers.LayerNormalization(epsilon=epsilon, name=f"{name}_norm2")(x)
    return add(x, dense(dense(y, 4, "_mlp_fc1", "gelu"), 1, "_mlp_fc2"), 2)


def _apply(
    shape: Shape,
    images: KerasTensor,
    num_classes: int,
    pooling: str = "token",
    positions: str = "learned",
    stochastic_depth: float = 0.0,
    epsilon: float = 1e-6,
    initializer: str = "glorot_uniform",
) -> KerasTensor:
    if pooling not in ("token", "average"):
        raise ValueError('`pooling` must be "token" or "average"')
    if positions not in ("learned", "sincos"):
        raise ValueError('`positions` must be "learned" or "sincos"')
    if min(images.shape[1:3]) < shape.patch:
        raise ValueError(f"Input size must be at least {shape.patch}x{shape.patch}")
    x = (common.imagenet_scaling if shape.dino else common.symmetric_scaling)(images)
    x = layers.Conv2D(
        shape.width,
        shape.patch,
        shape.patch,
        kernel_initializer="lecun_normal",
        name="patch_embed_proj",
    )(x)
    grid = x.shape[1:3] if positions == "learned" else None
    x = Tokens(grid, pooling == "token", name="tokens")(x)
    for index, drop in enumerate(common.drop_rates(stochastic_depth, DEPTH)):
        x = _block(x, shape, f"blocks_{index}", drop, epsilon, initializer)
    x = layers.LayerNormalization(epsilon=epsilon, name="norm")(x)
    pool = TokenPooling("both" if shape.dino else pooling, name="features")
    return common.logits(pool(x), num_classes, "zeros")


def _from_transformers(config: Mapping[str, Any]) -> tuple[str, dict[str, Any]] | None:
    kind = config.get("model_type")
    if kind not in ("vit", "dinov2") or config.get("hidden_act", "gelu") != "gelu":
        return None
    width, heads, patch = map(config.get, ("hidden_size", "num_attention_heads", "patch_size"))
    shape = Shape(width, heads, patch, kind == "dinov2")  # type: ignore[arg-type]
    options = {"epsilon": config["layer_norm_eps"]} if "layer_norm_eps" in config else {}
    return next(((name, options) for name, ours in SHAPES.items() if ours == shape), None)


_WEIGHTS = {
    "ViT_Ti16": "hf://timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "ViT_S16": "hf://timm/vit_small_patch16_224.augreg_in21k_ft_in1k",
    "ViT_B16": "hf://google/vit-base-patch16-224",
    "DINOv2_S14": "hf://facebook/dinov2-small",
    "DINOv2_B14": "hf://facebook/dinov2-base",
}

FAMILY = Family(
    "Vision transformers",
    {
        name: Architecture(
            functools.partial(_apply, shape),
            ("stochastic_depth",) if shape.dino else ("pooling", "positions", "stochastic_depth"),
            weights=_WEIGHTS[name],
            patch_size=shape.patch,
        )
        for name, shape in SHAPES.items()
    },
    aliases={
        r"(?:vit|deit)tinypatch16(?:224|384)?": "vitti16",
        r"(?:vit|deit)(?:(s)mall|(b)ase)patch16(?:224|384)?": r"vit\1\g<2>16",
        r"vit(?:(s)mall|(b)ase)patch14dinov2": r"dinov2\1\g<2>14",
        r"dinov2(?:(s)mall|(b)ase|vit([sb])14)": r"dinov2\1\2\g<3>14",
    },
    block_pattern=r"blocks_\d+(?=_)",
    torch=TorchCheckpoints(
        _from_transformers,
        renames=(
            (r"^(vit|dinov2)\.", ""),
            (r"^embeddings\.(?=cls_token)", ""),
            (r"^embeddings\.position_embeddings", "pos_embed"),
            (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
            (r"^encoder\.layer\.", "blocks."),
            (r"layernorm_before", "norm1"),
            (r"layernorm_after", "norm2"),
            (r"attention\.attention", "attn"),
            (r"attention\.output\.dense", "attn.proj"),
            (r"intermediate\.dense", "mlp.fc1"),
            (r"output\.dense", "mlp.fc2"),
            (r"layer_scale(\d)\.lambda1|ls(\d)\.gamma", r"ls\1\2.weight"),
            (r"^layernorm", "norm"),
        ),
        options={"initializer": "zeros"},  # Drawing random weights takes seconds.
    ),
)
