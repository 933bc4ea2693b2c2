"""Cuts a run short and estimates how long the whole one would take."""

import statistics
import time
from typing import Any

import keras

from kcv_train.training.fitting import Fitting
from kcv_train.utils import log
from kcv_train.utils.text import duration

_MIN_STEPS = 4
_SECONDS = 10


def _steady(seconds: list[float]) -> float:
    """Averages the later half: the first steps compile, then use prefetched batches."""
    return statistics.fmean(seconds[len(seconds) // 2 :])


class DryRun(keras.callbacks.Callback):
    """`forward_steps` is how many batches the validation of a real epoch takes."""

    def __init__(self, fitting: Fitting, forward_steps: int) -> None:
        super().__init__()
        self._job, self._timer, self._forward_steps = fitting.job, fitting.timer, forward_steps
        self._validated_at = self._save_seconds = 0.0

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        seconds = self._timer.step_seconds
        if self._job.hosts.largest(len(seconds) >= _MIN_STEPS and sum(seconds[1:]) >= _SECONDS):
            self.model.stop_training = True

    def on_test_end(self, logs: Any = None) -> None:
        self._validated_at = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._save_seconds = time.perf_counter() - self._validated_at

    def on_train_end(self, logs: Any = None) -> None:
        plan, seconds = self._job.plan, self._timer.step_seconds
        if plan.scope.runs_probe:
            seconds = seconds[:-1]  # The probe's last step is the solver.
        step = _steady(seconds)
        forward = self._forward_steps * _steady(self._timer.validation_step_seconds)
        epoch = plan.steps_per_epoch * step + forward + self._save_seconds
        epochs = plan.phases.epochs
        caveats = ", or less if it stops early" if self._job.config.early_stopping_patience else ""
        if len(plan.phases.sizes) > 1:
            caveats += ". Epochs at smaller sizes take less"
        log.result(
            "Dry run: training, validation and saving work, at "
            f"{plan.global_batch_size / step:.1f} images/s. Estimated time: {duration(epoch)} per "
            f"epoch and {duration(epoch * epochs)} for {epochs} epochs{caveats}."
        )
