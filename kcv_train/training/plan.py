"""Turns the batch, rate and epoch settings into the numbers that a run uses."""

import dataclasses
from collections.abc import Sequence

from kcv_train.config import Config
from kcv_train.errors import UsageError
from kcv_train.training import progressive
from kcv_train.utils import log


@dataclasses.dataclass(frozen=True)
class Pace:
    """The last incomplete batch of each epoch is dropped."""

    global_batch_size: int
    learning_rate: float
    steps_per_epoch: int
    #: Kept here, so that a longer run does not go back to smaller images.
    progressive_epochs: Sequence[int] = ()


def written_batch(config: Config, replicas: int) -> int:
    """Returns the global batch that the settings name, which `auto_batch_size` replaces."""
    return config.global_batch_size or config.batch_size * replicas


def resolve(config: Config, replicas: int, examples: int) -> Pace:
    """The rate is `initial_learning_rate` times the global batch over `batch_size`, if scaled.

    An automatic batch is one image on each device until it has been looked for.
    """
    batch = replicas if config.auto_batch_size else written_batch(config, replicas)
    if batch % replicas:
        lower = batch // replicas * replicas
        options = f"{lower} or {lower + replicas}" if lower else str(replicas)
        raise UsageError(
            f"`global_batch_size` must be a multiple of the device count ({replicas}). "
            f"Received: {batch}. Use {options}."
        )
    if examples < replicas:
        raise UsageError(
            f"{examples} training images cannot be shared among {replicas} devices. "
            "Use --strategy single."
        )
    if batch > examples:
        smaller = examples // replicas * replicas
        log.warn(
            f"A batch of {batch} is more than the {examples} training images; using {smaller}"
            f"{', with the learning rate lowered in proportion' * config.scale_learning_rate}."
        )
        batch = smaller
    require_an_update(config, examples // batch * (config.epochs - config.probe))
    rate = config.initial_learning_rate
    if config.scale_learning_rate:
        rate = rate * batch / config.batch_size
    growths = tuple(stage.first_epoch for stage in progressive.stages(config)[1:])
    return Pace(batch, rate, examples // batch, growths)


def require_an_update(config: Config, steps: int) -> None:
    if config.gradient_accumulation_steps > steps > 0:
        raise UsageError(
            f"`gradient_accumulation_steps` is {config.gradient_accumulation_steps}, but the run "
            f"has only {steps} steps, so it would never update. Lower it, or train for longer."
        )


def require_shareable(stored: Pace, replicas: int) -> None:
    """A resumed run keeps its global batch and rate on any number of devices that divides it."""
    if stored.global_batch_size % replicas:
        raise UsageError(
            f"This run's global batch of {stored.global_batch_size} cannot be shared among "
            f"{replicas} devices. Resume on a count that divides it, or start again with --fresh."
        )
