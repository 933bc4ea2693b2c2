"""What each weight's place in the network means for its training: freezing, rate and decay."""

import dataclasses
import math
import re

import keras

from kcv_train.config import Config
from kcv_train.errors import UsageError
from kcv_train.models.surgery import blocks
from kcv_train.training import learning_rate
from kcv_train.training.plan import Pace

_NO_KERNEL = re.compile("bias|token|pos|embedding")


@dataclasses.dataclass(frozen=True, eq=False)
class Role:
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
class Roles:
    """`norms` pairs each BatchNorm layer with its first epoch, infinite if it stays frozen."""

    weights: list[Role]
    norms: list[tuple[keras.layers.BatchNormalization, float]]


def assign(network: keras.Model, config: Config, pace: Pace) -> Roles:
    firsts, shares = dict[int, float](), dict[int, float]()
    if config.freeze or config.layer_decay < 1:
        backbone, _ = blocks.blocks(network)
        thaws = _thaws(len(backbone), config)
        for index, block in enumerate(backbone):
            for part in (part for layer in block for part in _parts(layer)):
                firsts[id(part)] = thaws[index]
                shares[id(part)] = config.layer_decay ** (len(backbone) - index)
    weights = [
        Role(
            weight,
            config.weight_decay if config.decay_norms_and_biases or _is_kernel(weight) else 0.0,
            shares.get(id(weight), 1.0),
            int(first),
            learning_rate.updates_before(first, config, pace),
        )
        for weight in network.trainable_variables
        if (first := firsts.get(id(weight), 0)) < math.inf
    ]
    if not weights:
        raise UsageError("The model has no trainable weights. Set `trainable` on some layers.")
    norms = [
        (layer, max(firsts.get(id(layer), 0), config.probe))
        for layer in network._flatten_layers()
        if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
    ]
    return Roles(weights, norms)


def _parts(layer: keras.Layer) -> list[object]:
    return [*layer._flatten_layers(), *layer.weights]


def _thaws(blocks: int, config: Config) -> list[float]:
    """Returns each block's first epoch. Those nearest the head thaw first."""
    frozen, stages = math.ceil(config.freeze * blocks - 1e-9), config.unfreeze_epochs
    downwards = [stages[n * len(stages) // frozen] if stages else math.inf for n in range(frozen)]
    return [*reversed(downwards), *[0] * (blocks - frozen)]


def _is_kernel(weight: keras.Variable) -> bool:
    return "kernel" in weight.name or (len(weight.shape) > 1 and not _NO_KERNEL.search(weight.name))
