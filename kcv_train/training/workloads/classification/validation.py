"""Keeps the model's outputs for the validation split, so that nothing is computed twice."""

from typing import Any

import keras
import numpy as np

from kcv_train.data.splits.types import ShardedStore, Split, StreamStore
from kcv_train.inference import metrics
from kcv_train.inference.outputs import Predictions
from kcv_train.training.engine.objective import ExampleOutputs
from kcv_train.training.engine.trainer import Trainer


class Validation(keras.callbacks.Callback):
    """Listens to each evaluation that it is a callback of."""

    def __init__(self, trainer: Trainer, split: Split, hosts: int) -> None:
        super().__init__()
        self._trainer, self._split, self._hosts = trainer, split, hosts
        self._batches: list[tuple[np.ndarray, ...]] = []

    def on_test_begin(self, logs: Any = None) -> None:
        self._batches = []
        self._trainer.on_evaluated = self._keep

    def on_test_end(self, logs: Any = None) -> None:
        self._trainer.on_evaluated = None

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        logs.update({f"val_{name}": value for name, value in self.exact().items()})

    def exact(self) -> dict[str, float]:
        """Returns the metrics that a running count can only approximate."""
        return (
            {"map": metrics.measure(self._predictions())["map"]} if self._split.multi_label else {}
        )

    def _keep(self, examples: ExampleOutputs) -> None:
        labels = examples.details["labels"]
        labels = labels.astype(np.uint8) if self._split.multi_label else labels.argmax(-1)
        self._batches.append((examples.details["logits"], labels, examples.mask > 0))

    def latest(self) -> Predictions | None:
        """Returns the last evaluation's predictions, if this process has made one."""
        return self._predictions() if self._batches else None

    def _predictions(self) -> Predictions:
        split = self._split
        logits, labels, read = map(self._in_storage_order, zip(*self._batches, strict=True))
        records = split.records[: len(read)][read]
        return Predictions(
            logits[read], labels[read], records, split.class_names, split.multi_label
        )

    def _in_storage_order(self, batches: tuple[np.ndarray, ...]) -> np.ndarray:
        """Undoes the way in which `data.pipeline.order` divides a pass between hosts."""
        row = batches[0].shape[1:]
        table = np.stack(batches).reshape(len(batches), self._hosts, -1, *row)
        if isinstance(self._split.store, ShardedStore):
            table = table.swapaxes(0, 1)
        elif isinstance(self._split.store, StreamStore):
            table = table.swapaxes(1, 2)
        return table.reshape(-1, *row)[: len(self._split)]
