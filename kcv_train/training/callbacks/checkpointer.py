"""Decides when to save a checkpoint, and gathers what goes into it."""

import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from kcv_train.config import Config
from kcv_train.errors import RunError
from kcv_train.runs import checkpoints
from kcv_train.runs.train_state import Position
from kcv_train.training.engine.trainer import Trainer
from kcv_train.training.storage import Writer


class Checkpointer(keras.callbacks.Callback):
    """Runs after the callbacks whose state it saves, and after the epoch's other files.

    Attributes:
        state: Returns all that a checkpoint holds beside the trainer's variables.
    """

    def __init__(
        self, trainer: Trainer, position: Position, config: Config, folder: str, writer: Writer
    ) -> None:
        super().__init__()
        self._trainer, self._position, self._config = trainer, position, config
        self._folder, self._writer = folder, writer
        self.state: Callable[[], dict[str, Any]] = dict
        self._saved_at = time.monotonic()
        self._saved_periods = self._periods()
        self._saved_position = (position.step, position.epoch)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        steps, minutes = self._config.checkpoint_every_steps, self._config.checkpoint_every_minutes
        if (
            (steps and self._position.step % steps == 0)
            or (minutes and time.monotonic() - self._saved_at >= minutes * 60)
            or self._periods() > self._saved_periods
        ):
            self.save()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        every = self._config.keep_every_epochs
        self.save(for_good=bool(every) and (epoch + 1) % every == 0)

    def save(self, for_good: bool = False) -> None:
        step = self._position.step
        if (step, self._position.epoch) == self._saved_position:
            return
        arrays = self._trainer.snapshot()
        weights = (array for name, array in arrays.items() if not name.startswith("metrics/"))
        if not all(np.isfinite(array).all() for array in weights):
            raise RunError(
                f"The weights overflowed by step {step} and were not saved; earlier checkpoints "
                "are whole. Start again with --fresh and a lower --initial_learning_rate."
            )
        data = checkpoints.encode(checkpoints.Checkpoint(self.state(), arrays))
        for_good = for_good or self._periods() > self._saved_periods
        keep = self._config.keep_checkpoints
        self._writer.do(lambda: checkpoints.save(self._folder, step, data, keep, for_good))
        self._saved_at, self._saved_periods = time.monotonic(), self._periods()
        self._saved_position = (step, self._position.epoch)

    def _periods(self) -> int:
        """Whole periods of `keep_every_hours` that the run has trained for."""
        hours = self._config.keep_every_hours
        return int(self._position.seconds / 3600 / hours) if hours else 0
