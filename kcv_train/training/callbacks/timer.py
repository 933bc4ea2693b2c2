"""Counts a run's steps and times them."""

import statistics
import time
from typing import Any

import keras
import numpy as np

from kcv_train.runs.history import TIMINGS
from kcv_train.training.engine.trainer import BaseTrainer
from kcv_train.training.job import Job


class StepTimer(keras.callbacks.Callback):
    """Runs before other callbacks, and adds the learning rate and timings to each epoch's logs.

    Attributes:
        adds_to_logs: Whether it adds anything to the logs.
        step_seconds: What each step of this epoch took, in this process.
        validation_seconds, validation_step_seconds: The same for the last validation.
    """

    def __init__(self, job: Job, trainer: BaseTrainer) -> None:
        super().__init__()
        self._trainer, self._state, self._plan = trainer, job.state, job.plan
        self.adds_to_logs = True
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
        last, first_call = self._trainer.last, self._trainer.steps_per_call
        ends_epoch = last.steps == self._trainer.steps_left
        if ends_epoch or not self.step_seconds:  # Calls between these run ahead of the device.
            np.asarray(last.health.get("loss"))
        self.record_step()
        self._state.step += last.steps
        if ends_epoch and first_call > 1 and (later := self.step_seconds[first_call:]):
            self.step_seconds[first_call:] = [statistics.fmean(later)] * len(later)

    def record_step(self) -> None:
        """Records the time since the previous step."""
        seconds, state = self._lap(), self._state
        self._steps_ended = self._mark
        steps = self._trainer.last.steps
        self.step_seconds += [seconds / steps] * steps
        state.seconds += seconds
        state.epoch_seconds += seconds
        state.epoch_waited += self._trainer.take_waited()

    def on_test_begin(self, logs: Any = None) -> None:
        self.validation_step_seconds = []
        self._lap()

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        self.validation_step_seconds.append(self._lap())

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        state, plan = self._state, self._plan
        self.validation_seconds = time.perf_counter() - self._steps_ended
        images = (state.step - epoch * plan.steps_per_epoch) * plan.global_batch_size
        timings = (
            state.epoch_seconds + self.validation_seconds,
            images / state.epoch_seconds,
            state.epoch_waited,
        )
        if self.adds_to_logs:
            logs["learning_rate"] = self._trainer.last_learning_rate()
            logs.update({k: round(value, 3) for k, value in zip(TIMINGS, timings, strict=True)})
        state.epoch_seconds = state.epoch_waited = 0.0
