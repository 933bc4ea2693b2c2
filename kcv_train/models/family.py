"""What a file in `architectures/` declares about its models, as its `FAMILY`."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import keras
from keras import KerasTensor

from kcv_train.config import Config
from kcv_train.models.surgery.heads import PretrainedHead

#: Logits from pretrained layers and a new classifier, and the head that came with the weights.
Pretrained = tuple[KerasTensor, PretrainedHead]


@dataclasses.dataclass(frozen=True)
class Architecture:
    """A network that can be built.

    Attributes:
        apply: Maps (RGB images in 0-255, number of classes, **options) to `common.logits(...)`.
        options: Names of the options that a user may give.
        weights: What `pretrained=True` loads: hf://owner/name, or a description of the weights
            that `apply_pretrained` fetches.
        apply_pretrained: `(config, images, build)`, for weights that the model's own package
            fetches. `build(**arguments)` calls `apply` with the run's classes and options.
        patch_size: The side of its patches, if it ignores pixels that fill none.
        projects: In published weights, a last layer with no bias gives an embedding, not classes.
    """

    apply: Callable[..., KerasTensor]
    options: tuple[str, ...] = ()
    weights: str | None = None
    apply_pretrained: (
        Callable[[Config, KerasTensor, Callable[..., KerasTensor]], Pretrained] | None
    ) = None
    patch_size: int | None = None
    projects: bool = False


@dataclasses.dataclass(frozen=True)
class TimmModel:
    """What timm saved of a model. `arguments` are its `model_args` and `global_pool`."""

    architecture: str
    arguments: dict[str, Any]
    weight_names: Collection[str]


def _average_pooled(saved: TimmModel) -> dict[str, Any]:
    if saved.arguments.get("global_pool") in ("avg", "fast", "fastavg"):
        del saved.arguments["global_pool"]
    return {}


@dataclasses.dataclass(frozen=True)
class TorchCheckpoints:
    """How a family loads timm's and transformers' safetensors files. Its layers have timm's names.

    Attributes:
        from_transformers: Maps a transformers configuration to the name of the model that fits it
            and further arguments of its `apply`, or to None.
        from_timm: Returns further arguments of `apply`, and removes from the model's `arguments`
            those that it honours. Any that are left get the checkpoint refused.
        renames: (pattern, replacement) pairs from stored weight names to our layers', in order.
        aliases: Like `Family.aliases`, for names that mean another model outside PyTorch.
        options: Arguments of `apply` for a model whose weights are about to be replaced.
    """

    from_transformers: Callable[[Mapping[str, Any]], tuple[str, dict[str, Any]] | None] = (
        lambda config: None
    )
    from_timm: Callable[[TimmModel], dict[str, Any]] = _average_pooled
    renames: Sequence[tuple[str, Any]] = ()
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Family:
    """Models that are built alike.

    Attributes:
        title: Its heading in `kcv-train models`.
        aliases: Pattern -> replacement, from other libraries' names to ours. Both are in lower
            case, without "-" and "_".
        block_pattern: Matches the start that the names of one block's layers have in common.
        options_of: Reads from a saved model the arguments of `apply` that its first weights set.
        require: Given a model's name, raises if a package that it needs is missing.
    """

    title: str
    architectures: Mapping[str, Architecture]
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)
    block_pattern: str | None = None
    torch: TorchCheckpoints | None = None
    options_of: Callable[[keras.Model], dict[str, Any]] = lambda model: {}
    require: Callable[[str], Any] = lambda name: None
