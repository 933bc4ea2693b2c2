"""Cuts a run short and estimates how long the whole one would take."""

import statistics
import time
from typing import Any

import keras

from kcv_train.config import Config
from kcv_train.runtime.hosts import Hosts
from kcv_train.training.callbacks.timer import Clock
from kcv_train.training.plan import Pace
from kcv_train.utils.text import duration

MOST_STEPS = 50
VALIDATION_STEPS = 3
_FEWEST_STEPS = 4
_SECONDS = 10


def _steady(seconds: list[float]) -> float:
    """The first steps compile, and draw on batches that piled up meanwhile."""
    return statistics.fmean(seconds[len(seconds) // 2 :])


class DryRun(keras.callbacks.Callback):
    def __init__(self, clock: Clock, hosts: Hosts) -> None:
        super().__init__()
        self._clock, self._hosts = clock, hosts
        self._validated_at = self._save_seconds = 0.0

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        seconds = self._clock.step_seconds
        if self._hosts.largest(len(seconds) >= _FEWEST_STEPS and sum(seconds[1:]) >= _SECONDS):
            self.model.stop_training = True

    def on_test_end(self, logs: Any = None) -> None:
        self._validated_at = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._save_seconds = time.perf_counter() - self._validated_at

    def estimate(self, config: Config, pace: Pace, forward_steps: int) -> str:
        """`forward_steps` is how many batches an epoch's validation takes."""
        probed = config.probe and config.epochs == 1  # Then the last "step" was the solver.
        step = _steady(self._clock.step_seconds[: -1 if probed else None])
        forward = forward_steps * _steady(self._clock.validation_step_seconds)
        epoch = pace.steps_per_epoch * step + forward + self._save_seconds
        stopping = ", or less if it stops early" if config.early_stopping_patience else ""
        stopping += ". Epochs at smaller sizes take less" * bool(config.progressive_sizes)
        return (
            f"Dry run: training, validation and saving work, at "
            f"{pace.global_batch_size / step:.1f} images/s. Estimated time: {duration(epoch)} "
            f"per epoch and {duration(epoch * config.epochs)} for {config.epochs} epochs{stopping}."
        )
