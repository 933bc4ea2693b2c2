"""What each epoch does, and in how many steps. The probe and the dry run are decided here."""

import dataclasses
import sys

from kcv_train.config import Config
from kcv_train.errors import UsageError
from kcv_train.runs.record import ResolvedSettings
from kcv_train.training import progressive
from kcv_train.training.progressive import SizeStage
from kcv_train.utils import log


@dataclasses.dataclass(frozen=True)
class Phases:
    """The epochs of a run, as the settings alone give them.

    Attributes:
        probe_epochs: 1 if the linear probe takes the first epoch, which has no gradient step.
        sizes: The sizes of training images, in order.
    """

    epochs: int
    probe_epochs: int
    sizes: list[SizeStage]

    @classmethod
    def of(cls, config: Config) -> "Phases":
        probe_epochs = 1 if config.probe else 0
        return cls(config.epochs, probe_epochs, progressive.stages(config, probe_epochs))

    @property
    def gradient_epochs(self) -> int:
        return self.epochs - self.probe_epochs

    @property
    def full_size(self) -> tuple[int, int]:
        return self.sizes[-1].size


@dataclasses.dataclass(frozen=True)
class Scope:
    """How much of the run this call carries out: all of it, or a dry run's sample.

    Attributes:
        epochs, steps_per_epoch: For `fit()`.
        epoch_offset: Layers are frozen as they will be so many epochs later.
        most_*: Limits on the batches of each kind.
    """

    epochs: int
    steps_per_epoch: int
    sizes: list[SizeStage]
    runs_probe: bool
    is_dry_run: bool = False
    epoch_offset: int = 0
    most_probe_batches: int = sys.maxsize
    most_batch_norm_batches: int = sys.maxsize
    most_validation_batches: int = sys.maxsize


@dataclasses.dataclass(frozen=True)
class TrainingPlan:
    global_batch_size: int
    learning_rate: float
    steps_per_epoch: int
    total_steps: int
    steps_per_update: int
    phases: Phases
    scope: Scope

    def updates_before(self, epoch: float) -> int:
        """Returns the optimizer updates in the run's first `epoch` epochs."""
        steps = max(epoch - self.phases.probe_epochs, 0) * self.steps_per_epoch
        return int(steps // self.steps_per_update)


def make(
    config: Config, resolved: ResolvedSettings, total_steps: int | None = None
) -> TrainingPlan:
    """`total_steps` may leave the last epoch short."""
    phases = Phases.of(config.replace(progressive_epochs=resolved.progressive_epochs))
    scope = Scope(phases.epochs, resolved.steps_per_epoch, phases.sizes, config.probe)
    if config.dry_run:  # One short epoch like the last, which costs the most.
        scope = Scope(
            epochs=1,
            steps_per_epoch=50,
            sizes=[SizeStage(phases.full_size, 0)],
            runs_probe=not phases.gradient_epochs,
            is_dry_run=True,
            epoch_offset=phases.epochs - 1,
            most_probe_batches=4,
            most_batch_norm_batches=1,
            most_validation_batches=3,
        )
    return TrainingPlan(
        resolved.global_batch_size,
        resolved.learning_rate,
        resolved.steps_per_epoch,
        total_steps or phases.epochs * resolved.steps_per_epoch,
        config.gradient_accumulation_steps,
        phases,
        scope,
    )


def written_batch(config: Config, replicas: int) -> int:
    """Returns the global batch that the settings name, which `auto_batch_size` replaces."""
    return config.global_batch_size or config.batch_size * replicas


def resolve(config: Config, replicas: int, examples: int) -> ResolvedSettings:
    """Computes the global batch size, the learning rate and the steps per epoch.

    A scaled learning rate is `initial_learning_rate` times the global batch over `batch_size`.
    With `auto_batch_size` the batch is one image per device until the search has run.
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
            f"{examples} training images cannot be split across {replicas} devices. "
            "Use --strategy single."
        )
    if batch > examples:
        smaller = examples // replicas * replicas
        lowered = (
            ", with the learning rate lowered in proportion" if config.scale_learning_rate else ""
        )
        log.warn(
            f"A batch of {batch} is more than the {examples} training images; using {smaller}"
            f"{lowered}."
        )
        batch = smaller
    phases = Phases.of(config)
    require_an_update(config, examples // batch * phases.gradient_epochs)
    learning_rate = config.initial_learning_rate
    if config.scale_learning_rate:
        learning_rate = learning_rate * batch / config.batch_size
    resize_epochs = [stage.first_epoch for stage in phases.sizes[1:]]
    return ResolvedSettings(batch, learning_rate, examples // batch, resize_epochs)


def require_an_update(config: Config, steps: int) -> None:
    if config.gradient_accumulation_steps > steps > 0:
        raise UsageError(
            f"`gradient_accumulation_steps` is {config.gradient_accumulation_steps}, but the run "
            f"has only {steps} steps, so it would never update. Lower it, or train for longer."
        )


def require_divisible(stored: ResolvedSettings, replicas: int) -> None:
    """A resumed run keeps its global batch, so the number of devices must divide it."""
    if stored.global_batch_size % replicas:
        raise UsageError(
            f"This run's global batch of {stored.global_batch_size} cannot be split across "
            f"{replicas} devices. Resume on a count that divides it, or start again with --fresh."
        )
