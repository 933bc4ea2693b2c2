"""Keeps a classifier's best epoch."""

from kcv_train.config import PREPROCESSING
from kcv_train.inference.outputs import Predictions
from kcv_train.runs import history, model_file
from kcv_train.runs.file_names import BEST_MODEL
from kcv_train.training.callbacks.epoch_files import EpochFiles
from kcv_train.training.engine.trainer import Trainer
from kcv_train.training.job import Job
from kcv_train.training.workloads.classification.validation import Validation
from kcv_train.utils import fs, log


class BestModel(EpochFiles):
    """Also writes `best.keras` and the best weights.

    `best.keras` carries its own score, so it is safe even from a run that resumes from an older
    checkpoint and then trains differently.

    Attributes:
        predictions: The best epoch's, if this process validated it.
    """

    def __init__(self, job: Job, trainer: Trainer, validation: Validation) -> None:
        record, settings = job.record, (*PREPROCESSING, "label_smoothing", "binary_cross_entropy")
        metadata = {"class_names": record.class_names, "multi_label": record.multi_label}
        super().__init__(
            job, trainer, metadata | {name: record.settings[name] for name in settings}
        )
        self._validation, self._path = validation, job.folder.path(BEST_MODEL)
        stored = model_file.metadata_of(fs.read_if_exists(self._path))
        self._best: history.Row | None = stored["metrics"] if stored else None
        self.predictions: Predictions | None = None

    def _beats(self, row: history.Row, other: history.Row) -> bool:
        metric = self._job.record.metric
        return history.rank(row, metric) > history.rank(other, metric)

    def _save_more(self, model: bytes) -> None:
        folder, writer = self._job.folder, self._job.writer
        *earlier, row = self._job.state.history
        if self._best and not self._beats(row, self._best):
            return
        # Weights kept outside the run folder may have outlived it, and best.keras with it.
        if not (any(self._beats(other, row) for other in earlier) and fs.exists(folder.weights)):
            weights = model_file.weights_bytes(self._trainer.network, folder.weights)
            writer.write(folder.weights, weights)
        writer.write(self._path, model)
        self._best, self.predictions = row, self._validation.latest()

    def read(self) -> bytes:
        """Returns `best.keras`, which the last epoch's model replaces if it is lost."""
        self._job.writer.wait()
        if model_file.metadata_of(best := fs.read_if_exists(self._path)) is None:
            log.warn(f"{BEST_MODEL} is missing or damaged; the last epoch's model takes its place.")
            self._best = None
            self.on_epoch_end(self._job.state.epoch - 1)
            self._job.writer.wait()
            best = fs.read_bytes(self._path)
        return best or b""
