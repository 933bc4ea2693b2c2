"""The learning-rate range test: trains briefly at a rising rate, and sees where the loss turns."""

import dataclasses
import itertools
import math
import os
import statistics
from collections.abc import Sequence
from typing import Any

import keras

from kcv_train.config import Config
from kcv_train.data.pipeline.batches import Pipeline
from kcv_train.data.pipeline.damage import Damage
from kcv_train.data.splits.opening import open_splits
from kcv_train.data.splits.types import Split, StreamStore
from kcv_train.errors import RunError, advising_on_memory
from kcv_train.models import model_settings
from kcv_train.reporting import lr_plot
from kcv_train.runs.origin import Origin
from kcv_train.runtime import cluster
from kcv_train.runtime.hosts import Hosts
from kcv_train.training import assembly, fitting, job, plan, progressive, storage
from kcv_train.training.callbacks.watchdog import MOST_SKIPPED_IN_A_ROW
from kcv_train.training.engine.trainer import Trainer
from kcv_train.training.tools import linear_probe
from kcv_train.utils import log

UPDATES = 100
_FIRST_RATE, _LAST_RATE = 1e-6, 10.0
#: Updates to either side that the smoothed loss averages.
_REACH = 4
_PROBED_IMAGES = 4096


@dataclasses.dataclass(frozen=True)
class RateTest:
    """What `find_learning_rate` found.

    Attributes:
        suggestion: For `initial_learning_rate`, with the other settings as they were.
        rates: Each update's rate, as `initial_learning_rate` would give it.
        losses: The training loss before each update.
        plot: The path of an SVG file.
    """

    suggestion: float
    rates: list[float] = dataclasses.field(repr=False)
    losses: list[float] = dataclasses.field(repr=False)
    plot: str

    def _repr_svg_(self) -> str:
        return lr_plot.svg(self.rates, self.losses, smoothed(self.losses), self.suggestion)


def run(
    origin: Origin, config: Config, extras: assembly.Extras, among: cluster.Cluster | None
) -> RateTest:
    folder = os.path.join("runs", f"{origin.recipe}-rate-test")
    folder = storage.join(config.run_dir, "rate_test") if config.run_dir else folder
    peers, hardware = job.connect(config, (), True, among)
    peers.from_chief(lambda: storage.make_writable(folder, "run_dir"))
    config = model_settings.settle(config.replace(unfreeze_epochs=(), cache="none"), extras.model)
    train = open_splits(config).train
    planned = plan.resolve(config, hardware.plan.replicas, len(train))
    growth = (_LAST_RATE / _FIRST_RATE) ** (1 / (UPDATES - 1))
    rising = keras.optimizers.schedules.ExponentialDecay(_FIRST_RATE, 1, growth)
    with advising_on_memory(assembly.TOO_LARGE), hardware.in_effect():
        network = assembly.network(config, train, extras, hardware)
        if config.auto_batch_size:
            planned = assembly.fitted_pace(config, network, train, hardware, peers)
        objective = assembly.objective(config, train, extras)
        trainer = assembly.trainer(config, network, objective, hardware, planned, rising)
        weights = network.get_weights()  # They may be those of the user's own model.
        try:
            with fitting.explained(planned.global_batch_size, isinstance(train.store, StreamStore)):
                losses = _losses(config, trainer, train, peers, extras)
        finally:
            trainer.sync()
            network.set_weights(weights)
    scale = planned.learning_rate / config.initial_learning_rate
    rates = [_FIRST_RATE * growth**update / scale for update in range(len(losses))]
    found = RateTest(suggest(rates, losses), rates, losses, storage.join(folder, "rate_test.svg"))
    if peers.is_chief:
        _publish(found, folder, config.initial_learning_rate)
    return found


def _losses(
    config: Config, trainer: Trainer, train: Split, hosts: Hosts, extras: assembly.Extras
) -> list[float]:
    def pipeline(split: Split, config: Config) -> Pipeline:
        return Pipeline(split, config, trainer.step.batch_size, host=hosts.index, hosts=hosts.count)

    if config.probe:
        log.info("Fitting the classifier alone first, as the run would.")
        sample, chunks = pipeline(linear_probe.spread_over(train, _PROBED_IMAGES), config), []
        trainer.on_rows = lambda rows: chunks.append(linear_probe.chunk_of(rows))
        trainer.evaluate(sample.evaluation(), steps=sample.evaluation_steps, verbose=0)
        linear_probe.fit_classifier(config, train, trainer, chunks)
    trainer.enter(config.probe)
    log.info(f"Training {config.model_name} for up to {UPDATES} updates, at a rising rate.")
    source = pipeline(train, config.replace(image_size=progressive.stages(config)[-1].size))
    watch = _Watch(trainer, config.gradient_accumulation_steps, source.damage)
    batches = source.training(0, extras.augment, trainer.devices.plan.augment_on == "device")
    steps = UPDATES * config.gradient_accumulation_steps + MOST_SKIPPED_IN_A_ROW
    trainer.fit(batches, steps_per_epoch=steps, callbacks=[watch], shuffle=False, verbose=0)
    return watch.losses


class _Watch(keras.callbacks.Callback):
    """Keeps each update's loss, and stops when it has clearly diverged."""

    def __init__(self, trainer: Trainer, accumulation: int, damage: Damage) -> None:
        super().__init__()
        self._trainer, self._accumulation, self._damage = trainer, accumulation, damage
        self._held: list[float] = []
        self._line = log.StatusLine()
        self.losses: list[float] = []

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._damage.check()
        health, losses = self._trainer.last.health, self.losses
        loss = float(health["loss"])
        if health["finite"]:  # A skipped step does not move the rate on.
            self._held.append(loss)
        if len(self._held) == self._accumulation:
            losses.append(statistics.fmean(self._held))
            self._held = []
            if self._line.live or len(losses) % 20 == 0:
                self._line.show(f"Update {len(losses)}  loss {losses[-1]:.3f}")
        start = smoothed(losses)[: 4 * _REACH]
        diverged = len(losses) > len(start) and min(losses[-3:]) > 3 * max(start)
        if diverged or len(losses) == UPDATES or not math.isfinite(loss):
            self._trainer.stop_training = True

    def on_train_end(self, logs: Any = None) -> None:
        self._line.clear()


def smoothed(losses: Sequence[float]) -> list[float]:
    """A centred mean, which does not lag behind the rate as a running one would."""
    spans = (losses[max(at - _REACH, 0) : at + _REACH + 1] for at in range(len(losses)))
    return [statistics.fmean(span) for span in spans]


def suggest(rates: Sequence[float], losses: Sequence[float]) -> float:
    """Returns a tenth of the last rate at which the smoothed loss is still near its lowest.

    The lowest point itself would be chance where the loss is flat, as it is after a probe.
    """
    if len(losses) <= 2 * _REACH:
        raise RunError(
            "The loss is not finite even at the smallest rates, so no rate can help. Check your "
            "own loss or model, or try --use_mixed_precision=false."
        )
    smooth = smoothed(losses)
    lowest = smooth.index(min(smooth))
    noise = _noise(losses[: max(lowest, len(losses) // 2) + 1])
    rises = [(loss - smooth[lowest]) for loss in smooth[lowest:]]
    valley = itertools.takewhile(lambda rise: rise <= 4 * noise, rises)
    last = max(at for at, rise in enumerate(valley, lowest) if rise <= 2 * noise)
    return float(f"{rates[last] / 10:.2g}")


def _noise(losses: Sequence[float]) -> float:
    """The typical change from one batch to the next."""
    return statistics.median(abs(b - a) for a, b in itertools.pairwise(losses))


def _publish(found: RateTest, folder: str, before: float) -> None:
    rows = "".join(f"{r:g},{loss:g}\n" for r, loss in zip(found.rates, found.losses, strict=True))
    storage.write(storage.join(folder, "rate_test.csv"), f"learning_rate,loss\n{rows}".encode())
    storage.write(found.plot, found._repr_svg_().encode())
    if found.suggestion < found.rates[0] or found.suggestion > found.rates[-1] / 11:
        log.warn("The loss has no clear turn within the range that was tried. Look at the plot.")
    print(
        f"Suggested: --initial_learning_rate {found.suggestion:g} (it is {before:g} now)\n"
        f"Plot: {found.plot}",
        flush=True,
    )
