"""Summaries for TensorBoard, laid out as Keras's own callback does."""

import contextlib
import re
import statistics
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorboard.plugins.histogram import metadata as histograms

from kcv_train.errors import RunError
from kcv_train.runs.train_state import Position
from kcv_train.training import storage
from kcv_train.training.callbacks.timer import Clock
from kcv_train.training.engine.trainer import Trainer
from kcv_train.training.plan import Pace
from kcv_train.utils import log

_EVERY_STEPS = 100


def _summarise(name: str, value: np.ndarray) -> None:
    if value.ndim == 0:
        tf.summary.scalar(name, float(value))
    elif value.ndim == 4 and value.shape[-1] in (1, 3, 4):
        tf.summary.image(name, value if value.dtype == np.uint8 else value.astype(np.float32))
    else:
        # `tf.summary.histogram` needs 240 bytes for each value.
        value = value[np.isfinite(value)].astype(np.float32, copy=False)
        low, high = (float(value.min()), float(value.max())) if value.size else (0.0, 0.0)
        counts, edges = np.histogram(value, 30, (low, max(high, low + 1e-4 * max(abs(low), 1e-4))))
        table = np.stack([edges[:-1], edges[1:], counts], 1)
        tf.summary.write(name, table, metadata=histograms.create_summary_metadata(None, None))


class Summaries(keras.callbacks.Callback):
    def __init__(
        self,
        trainer: Trainer,
        clock: Clock,
        position: Position,
        pace: Pace,
        folder: str,
        queue: storage.Writer,
        histograms: bool,
    ) -> None:
        super().__init__()
        self._histograms = histograms
        self._trainer, self._clock, self._position = trainer, clock, position
        self._pace, self._folder, self._queue = pace, folder, queue
        self._writers: dict[str, tf.summary.SummaryWriter] = {}

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._position.step % _EVERY_STEPS == 0:
            health = self._trainer.last.health
            scalars = {f"batch_{name}": health[name] for name in ("loss", "gradient_norm")}
            seconds = statistics.fmean(self._clock.step_seconds[-_EVERY_STEPS:])
            scalars.update(batch_steps_per_second=1 / seconds, skipped_steps=health["skipped"])
            self.write("train", scalars, self._position.step)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        row = {name: value for name, value in self._position.history[-1].items() if name != "epoch"}
        row["steps_per_second"] = row["images_per_second"] / self._pace.global_batch_size
        parts: dict[str, dict[str, Any]] = {"train": {}}
        for column, value in row.items():
            part, _, name = re.sub("^val_", "validation/", column).rpartition("/")
            parts.setdefault(part or "train", {})[f"epoch_{name}"] = value
        for role in self._trainer.step.updater.active if self._histograms else ():
            parts["train"][role.weight.path] = self._trainer.copy_of(role.weight).ravel()
        for part, values in parts.items():
            self.write(part, values, epoch + 1)

    def close(self) -> None:
        def close_all() -> None:
            for writer in self._writers.values():
                with contextlib.suppress(tf.errors.OpError):
                    writer.close()

        with contextlib.suppress(RunError):  # The runner hears of a failed upload anyway.
            self._queue.do(close_all)

    def write(self, part: str, given: dict[str, Any], step: int) -> None:
        """Numbers become scalars, batches of pictures images, and other arrays histograms."""
        folder = storage.join(self._folder, part)
        values = {name: np.asarray(value) for name, value in given.items()}

        def write() -> None:
            try:
                if part not in self._writers:
                    self._writers[part] = tf.summary.create_file_writer(folder)
                with self._writers[part].as_default(step):
                    for name, value in values.items():
                        _summarise(name, value)
                self._writers[part].flush()
            except tf.errors.OpError as error:  # No reason to lose the run.
                log.warn(f"Could not write TensorBoard events to {folder}: {error.message}")

        self._queue.do(write)
