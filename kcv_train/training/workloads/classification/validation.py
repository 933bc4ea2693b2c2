"""Keeps the model's outputs for the validation split, so that nothing is computed twice."""

import math
from typing import Any

import keras
import numpy as np

from kcv_train.data.splits.types import ShardedStore, Split, StreamStore
from kcv_train.inference import metrics
from kcv_train.inference.outputs import Collector, Predictions
from kcv_train.training.engine.objective import ExampleOutputs
from kcv_train.training.engine.trainer import Trainer


class Validation(keras.callbacks.Callback):
    """Listens to each evaluation that it is a callback of."""

    def __init__(self, trainer: Trainer, split: Split, hosts: int) -> None:
        super().__init__()
        self._trainer, self._split, self._hosts = trainer, split, hosts
        self._latest: Predictions | None = None

    def on_test_begin(self, logs: Any = None) -> None:
        split, self._latest, self._step = self._split, None, 0
        self._collector = Collector(split.records, split.class_names, split.multi_label)
        self._trainer.on_evaluated = self._keep

    def on_test_end(self, logs: Any = None) -> None:
        self._trainer.on_evaluated = None
        self._latest = self._collector.predictions()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        logs.update({f"val_{name}": value for name, value in self.exact().items()})

    def exact(self) -> dict[str, float]:
        """Returns the metrics that a running count can only approximate."""
        if not self._split.multi_label or self._latest is None:
            return {}
        return {"map": metrics.mean_average_precision(self._latest)}

    def latest(self) -> Predictions | None:
        """Returns the last evaluation's predictions, if this process has made one."""
        return self._latest

    def _keep(self, examples: ExampleOutputs) -> None:
        read = examples.mask > 0
        logits, labels = (examples.details[name][read] for name in ("logits", "labels"))
        self._collector.add(self._positions(len(read))[read], logits, labels)
        self._step += 1

    def _positions(self, batch: int) -> np.ndarray:
        """Undoes the way in which `data.pipeline.order` divides a pass between hosts."""
        rows = batch // self._hosts
        host, row = np.divmod(np.arange(batch), rows)
        if isinstance(self._split.store, ShardedStore):
            return (host * math.ceil(len(self._split) / batch) + self._step) * rows + row
        if isinstance(self._split.store, StreamStore):
            return self._step * batch + row * self._hosts + host
        return self._step * batch + np.arange(batch)
