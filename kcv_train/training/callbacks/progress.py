"""Tells the user how training is going: a live line, and a line per epoch."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import keras

from kcv_train.config import Config
from kcv_train.runs.train_state import Position
from kcv_train.training.callbacks.timer import TIMINGS, Clock
from kcv_train.training.engine.trainer import Trainer
from kcv_train.training.plan import Pace
from kcv_train.utils import log
from kcv_train.utils.text import duration

_RECENT_STEPS = 50


def scores(logs: dict[str, float]) -> str:
    return "  ".join(f"{name} {value:.4f}" for name, value in logs.items())


class Progress(keras.callbacks.Callback):
    """Rewrites its line in a terminal or notebook; elsewhere prints it every half minute."""

    def __init__(
        self,
        trainer: Trainer,
        clock: Clock,
        position: Position,
        pace: Pace,
        config: Config,
        steps: int,
    ) -> None:
        super().__init__()
        self._trainer, self._clock, self._position = trainer, clock, position
        self._pace, self._epochs, self._every = pace, config.epochs, config.log_every_steps
        self._line = log.StatusLine(rewrite=not self._every)
        self._shown_at = time.monotonic()
        self._steps = steps
        self.show_epoch: Callable[[int, dict[str, float]], None] = self._epoch_line
        self._step_seconds = 0.0

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if (batch + 1) % self._every if self._every else not self._due():
            return
        position = self._position
        self._show(
            f"Epoch {position.epoch + 1}/{self._epochs}  step {batch + 1}/{self.params['steps']}  "
            f"loss {float(self._trainer.last.health['loss']):.3f}  "
            f"{self._pace.global_batch_size / self._typical_step():.1f} images/s  "
            f"{position.epoch_waited / position.epoch_seconds:.0%} waiting for data  "
            f"{self._left()} left"
        )

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        self.tell(f"validating, batch {batch + 1}")

    def tell(self, doing: str) -> None:
        if self._due():
            self._show(f"Epoch {self._position.epoch + 1}/{self._epochs}  {doing}")

    def _due(self) -> bool:
        return time.monotonic() - self._shown_at >= (0.5 if self._line.live else 30)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.clear()
        self.show_epoch(epoch, logs)
        self._shown_at = time.monotonic()

    def _epoch_line(self, epoch: int, logs: dict[str, float]) -> None:
        metrics = {k: v for k, v in logs.items() if k not in (*TIMINGS, "learning_rate", "step")}
        log.info(
            f"Epoch {epoch + 1}/{self._epochs}  {scores(metrics)}  "
            f"rate {logs['learning_rate']:.3g}  {logs['images_per_second']:.1f} images/s  "
            f"{logs['data_wait_seconds']:.1f} s waiting for data  {self._left()} left"
        )

    def clear(self) -> None:
        self._line.clear()

    def _typical_step(self) -> float:
        # An epoch's first step may include compiling, and says little about the rest.
        seconds = self._clock.step_seconds
        if recent := (seconds[1:] or seconds)[-_RECENT_STEPS:]:
            self._step_seconds = statistics.fmean(recent)
        return self._step_seconds

    def _left(self) -> str:
        position = self._position
        steps = self._steps - position.step
        validations = (self._epochs - position.epoch) * self._clock.validation_seconds
        return duration(steps * self._typical_step() + validations)

    def _show(self, line: str) -> None:
        self._shown_at = time.monotonic()
        self._line.show(line)
