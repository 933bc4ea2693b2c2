"""What each weight's place in the network means for its training: freezing, rate and decay."""

import dataclasses
import math
import re

import keras

from kcv_train._compat import keras_internals
from kcv_train.config import Config
from kcv_train.errors import UsageError
from kcv_train.models.surgery import blocks
from kcv_train.training.plan import TrainingPlan

_NO_KERNEL = re.compile("bias|token|pos|embedding")


@dataclasses.dataclass(frozen=True, eq=False)
class ParamGroup:
    """A weight that trains at some time.

    Attributes:
        first_epoch, first_update: How many of each go by while it is still frozen.
        rate: Its share of the schedule's rate.
    """

    weight: keras.Variable
    decay: float
    rate: float = 1.0
    first_epoch: int = 0
    first_update: int = 0


@dataclasses.dataclass(frozen=True)
class ParamGroups:
    """`norms` pairs each BatchNorm layer with its first epoch, infinite if it stays frozen."""

    weights: list[ParamGroup]
    norms: list[tuple[keras.layers.BatchNormalization, float]]


def assign(network: keras.Model, config: Config, plan: TrainingPlan) -> ParamGroups:
    firsts, shares = dict[int, float](), dict[int, float]()
    if config.freeze or config.layer_decay < 1:
        backbone, _ = blocks.blocks(network)
        thaws = _thaws(len(backbone), config)
        for index, block in enumerate(backbone):
            for part in (part for layer in block for part in _parts(layer)):
                firsts[id(part)] = thaws[index]
                shares[id(part)] = config.layer_decay ** (len(backbone) - index)
    weights = [
        ParamGroup(
            weight,
            config.weight_decay if config.decay_norms_and_biases or _is_kernel(weight) else 0.0,
            shares.get(id(weight), 1.0),
            int(first),
            plan.updates_before(first),
        )
        for weight in network.trainable_variables
        if (first := firsts.get(id(weight), 0)) < math.inf
    ]
    if not weights:
        raise UsageError("The model has no trainable weights. Set `trainable` on some layers.")
    norms = [
        (layer, max(firsts.get(id(layer), 0), plan.phases.probe_epochs))
        for layer in keras_internals.all_layers(network)
        if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
    ]
    return ParamGroups(weights, norms)


def _parts(layer: keras.Layer) -> list[object]:
    return [*keras_internals.all_layers(layer), *layer.weights]


def _thaws(blocks: int, config: Config) -> list[float]:
    """Returns each block's first epoch. Those nearest the head thaw first."""
    frozen, stages = math.ceil(config.freeze * blocks - 1e-9), config.unfreeze_epochs
    downwards = [stages[n * len(stages) // frozen] if stages else math.inf for n in range(frozen)]
    return [*reversed(downwards), *[0] * (blocks - frozen)]


def _is_kernel(weight: keras.Variable) -> bool:
    return "kernel" in weight.name or (len(weight.shape) > 1 and not _NO_KERNEL.search(weight.name))
