"""What each epoch leaves in the run folder: `metrics.csv` and the saved models."""

import csv
import io
import math
from typing import Any

import keras

from kcv_train.config import FRAMING
from kcv_train.inference.outputs import Predictions
from kcv_train.runs import model_file
from kcv_train.runs.train_state import Position
from kcv_train.training import storage
from kcv_train.training.engine.trainer import Trainer
from kcv_train.training.job import Job
from kcv_train.training.workloads.classification.validation import Validation

Row = dict[str, float]


def metrics_csv(history: list[Row]) -> bytes:
    text = io.StringIO()
    columns = dict.fromkeys(name for row in history for name in row)
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows(history)
    return text.getvalue().encode()


def read_history(data: bytes) -> list[Row]:
    return [
        {name: (int if name == "epoch" else float)(cell) for name, cell in row.items() if cell}
        for row in csv.DictReader(io.StringIO(data.decode()))
    ]


def columns(history: list[Row]) -> dict[str, list[float]]:
    return {name: [row[name] for row in history if name in row] for name in history[-1]}


class History(keras.callbacks.Callback):
    """Adds each epoch's logs to the position, once the user's callbacks have added theirs."""

    def __init__(self, position: Position, steps_per_epoch: int, steps: int) -> None:
        super().__init__()
        self._position, self._steps_per_epoch, self._steps = position, steps_per_epoch, steps

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        numbers = {name: float(v) for name, v in logs.items() if hasattr(v, "__float__")}
        self._position.history.append({"epoch": epoch + 1, **numbers})
        # Even if a callback cut the epoch short.
        self._position.step = min((epoch + 1) * self._steps_per_epoch, self._steps)
        self._position.stopped_early = self.model.stop_training


class Outputs(keras.callbacks.Callback):
    """The best epoch has the highest `headline` metric and, among equals, the lowest `val_loss`.

    `best.keras` carries its own score, so it is safe even from a run that resumes from an older
    checkpoint and takes another course.
    """

    def __init__(self, job: Job, trainer: Trainer, validation: Validation | None) -> None:
        super().__init__()
        record, folder, overwrite = job.record, job.folder, job.config.dry_run
        self._trainer, self._validation, self._position = trainer, validation, job.start.position
        self._folder, self._writer = folder, job.writer
        #: Of the best epoch, if this process validated it.
        self.best_predictions: Predictions | None = None
        self._note = {
            "class_names": record["class_names"],
            "multi_label": record["multi_label"],
            **{
                name: record["settings"][name]
                for name in (*FRAMING, "label_smoothing", "binary_cross_entropy")
            },
        }
        best = None if overwrite else model_file.note_of(storage.read(folder.path("best.keras")))
        self._best: Row | None = best["metrics"] if best else None

    def _score(self, row: Row | None) -> tuple[float, float]:
        if row is None or not math.isfinite(row["val_loss"]):
            return -math.inf, -math.inf
        return row[self._trainer.step.objective.headline], -row["val_loss"]

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        folder, network = self._folder, self._trainer.network
        *earlier, row = self._position.history
        is_best = self._best is None or self._score(row) > self._score(self._best)
        # Weights kept outside the run folder may have outlived it, and best.keras with it.
        beaten = any(self._score(other) > self._score(row) for other in earlier)
        with self._trainer.averaged(), storage.explained("a temporary copy of the model"):
            model = model_file.keras_bytes(network, {**self._note, "metrics": row})
            if is_best and not (beaten and storage.exists(folder.weights)):
                weights = model_file.weights_bytes(network, folder.weights)
                self._writer.write(folder.weights, weights)
        if is_best:
            self._writer.write(folder.path("best.keras"), model)
            self._best = row
            self.best_predictions = self._validation.latest() if self._validation else None
        self._writer.write(folder.path("last.keras"), model)
        self._writer.write(folder.path("metrics.csv"), metrics_csv(self._position.history))
