"""Keeps the run's position and timings."""

import time
from typing import Any

import keras

from kcv_train.runs.train_state import Position
from kcv_train.training.engine.trainer import Trainer
from kcv_train.training.plan import Pace

#: The columns of `metrics.csv` that differ between two runs of one command.
TIMINGS = ("seconds", "images_per_second", "data_wait_seconds")


class Clock(keras.callbacks.Callback):
    """Runs before all other callbacks, and adds the rate and the timings to each epoch's logs.

    Attributes:
        step_seconds: What each step of this epoch took, in this process.
        validation_seconds, validation_step_seconds: The same for the last validation.
    """

    def __init__(self, trainer: Trainer, position: Position, pace: Pace) -> None:
        super().__init__()
        self._trainer, self._position, self._pace = trainer, position, pace
        self.step_seconds: list[float] = []
        self.validation_step_seconds: list[float] = []
        self.validation_seconds = 0.0
        self._mark = self._steps_ended = 0.0

    def _lap(self) -> float:
        before, self._mark = self._mark, time.perf_counter()
        return self._mark - before

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.step_seconds = []
        self._lap()
        self._steps_ended = self._mark

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.book()
        self._position.step += 1

    def book(self) -> None:
        """Counts the time since the last step as another's."""
        seconds, position = self._lap(), self._position
        self._steps_ended = self._mark
        self.step_seconds.append(seconds)
        position.seconds += seconds
        position.epoch_seconds += seconds
        position.epoch_waited += self._trainer.last.waited

    def on_test_begin(self, logs: Any = None) -> None:
        self.validation_step_seconds = []
        self._lap()

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        self.validation_step_seconds.append(self._lap())

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        position, pace = self._position, self._pace
        self.validation_seconds = time.perf_counter() - self._steps_ended
        images = (position.step - epoch * pace.steps_per_epoch) * pace.global_batch_size
        logs["learning_rate"] = self._last_rate()
        timings = (
            position.epoch_seconds + self.validation_seconds,
            images / position.epoch_seconds,
            position.epoch_waited,
        )
        logs.update({name: round(value, 3) for name, value in zip(TIMINGS, timings, strict=True)})
        position.epoch_seconds = position.epoch_waited = 0.0

    def _last_rate(self) -> float:
        trainer, rate = self._trainer, self._trainer.optimizer._learning_rate
        if isinstance(rate, keras.Variable):
            return float(trainer.copy_of(rate))
        return float(rate(max(int(trainer.copy_of(trainer.optimizer.iterations)) - 1, 0)))
