"""A first epoch that fits the classifier alone, on features that are computed once."""

import dataclasses
import hashlib
import io
import json
import time
import zipfile
from typing import Any

import keras
import numpy as np

from kcv_train.config import SETTINGS, Config
from kcv_train.data.pipeline import weighting
from kcv_train.data.pipeline.batches import Pipeline
from kcv_train.data.splits.opening import subset
from kcv_train.data.splits.types import Split
from kcv_train.training import storage
from kcv_train.training.engine.trainer import Trainer
from kcv_train.training.fitting import Fitting
from kcv_train.training.job import Job
from kcv_train.training.tools import logistic_regression
from kcv_train.training.workloads.classification.class_objective import Rows
from kcv_train.utils import log

_MOST_VALUES = 2 * 10**8  # Of features and labels: 0.8 GB, which the solver copies twice.
_SECONDS_BETWEEN_SAVES = 60
_DRY_RUN_STEPS = 4

Chunk = dict[str, np.ndarray]


class Probe(keras.callbacks.Callback):
    """Does the epoch's work as it begins, and has `fit()` pass over its steps.

    Features go to the checkpoint folder as they come, so an interrupted probe goes on from there.
    """

    def __init__(self, job: Job, trainer: Trainer, fitting: Fitting, split: Split) -> None:
        super().__init__()
        self._job, self._trainer, self._fitting, self._split = job, trainer, fitting, split
        self._layer = trainer.network.get_layer("logits")
        fixed = [job.record["settings"][k] for k, f in SETTINGS.items() if not f.metadata["free"]]
        same = [fixed, job.record["data"], job.record["resolved"], job.hosts.count]
        self._prefix = f"features-{hashlib.sha256(json.dumps(same).encode()).hexdigest()[:12]}-"

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        job, position = self._job, self._job.start.position
        if epoch:
            self.on_train_end()
        elif not position.step:
            fit_classifier(job.config, self._split, self._trainer, self._features())
            self._fitting.clock.book()
            position.step, self._trainer.steps_to_skip = (
                job.pace.steps_per_epoch,
                self.params["steps"],
            )

    def on_train_end(self, logs: Any = None) -> None:
        def remove() -> None:  # The epoch's checkpoint has been written by now.
            for name in storage.names_in(self._job.folder.checkpoints):
                if name.startswith(self._prefix):
                    storage.remove(storage.join(self._job.folder.checkpoints, name))

        if self._job.hosts.is_chief:
            self._job.writer.do(remove)

    def _pipeline(self) -> Pipeline:
        job, split = self._job, self._split
        most = _MOST_VALUES // sum(self._layer.kernel.shape)
        if job.config.dry_run:
            most = _DRY_RUN_STEPS * job.pace.global_batch_size
        if len(split) > most:
            log.info(f"The probe uses {most:,} of the {len(split):,} training images.")
        config, hosts = job.config.replace(cache="none"), job.hosts
        batch = job.pace.global_batch_size
        pipeline = Pipeline(
            spread_over(split, most), config, batch, host=hosts.index, hosts=hosts.count
        )
        pipeline.damage = self._fitting.damage["train"]
        return pipeline

    def _features(self) -> list[Chunk]:
        pipeline, batches = self._pipeline(), self._stored()
        steps, saved, saved_at = pipeline.evaluation_steps, len(batches), time.monotonic()

        def save() -> None:
            nonlocal saved, saved_at
            if self._job.hosts.is_chief and len(batches) > saved:
                data, new = io.BytesIO(), batches[saved:]
                np.savez(data, **{name: np.stack([b[name] for b in new]) for name in new[0]})  # type: ignore[arg-type]
                self._job.writer.write(self._path(saved), data.getvalue())
            saved, saved_at = len(batches), time.monotonic()

        def keep(rows: Rows) -> None:
            batches.append(chunk_of(rows))
            self._fitting.clock.book()
            if self._job.hosts.is_chief:
                self._fitting.progress.tell(f"computing features, batch {len(batches)}/{steps}")
            if time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                save()

        log.info("Epoch 1 fits the classifier alone, on features that are computed once.")
        if saved < steps:
            self._trainer.on_rows = keep
            try:
                self._trainer.evaluate(
                    pipeline.evaluation().skip(saved),
                    steps=steps - saved,
                    callbacks=[_Polling(self._fitting, pipeline)],
                    verbose=0,
                )
            finally:
                self._trainer.on_rows = None
                save()
        return batches

    def _path(self, first_batch: int) -> str:
        return storage.join(self._job.folder.checkpoints, f"{self._prefix}{first_batch}")

    def _stored(self) -> list[Chunk]:
        batches: list[Chunk] = []

        def following() -> bytes:
            return storage.read(self._path(len(batches))) or b""

        while data := self._job.hosts.bytes_from_chief(following):
            try:
                stacks = dict(np.load(io.BytesIO(data)))
            except (zipfile.BadZipFile, ValueError, EOFError):
                break
            batches += [
                dict(zip(stacks, b, strict=True)) for b in zip(*stacks.values(), strict=True)
            ]
        return batches


def chunk_of(rows: Rows) -> Chunk:
    """Keeps what `fit_classifier` needs of an evaluated batch."""
    return {"mask": rows.mask > 0, **{name: rows.details[name] for name in ("features", "labels")}}


def spread_over(split: Split, most: int) -> Split:
    """Returns an even sample of at most so many examples."""
    if len(split) <= most:
        return split
    return subset(split, np.arange(most) * len(split) // most)


def fit_classifier(config: Config, split: Split, trainer: Trainer, batches: list[Chunk]) -> None:
    """Sets the last layer from the rows of `split`, and adds their scores to the metrics."""
    layer = trainer.network.get_layer("logits")
    features, labels = (
        np.concatenate([batch[name][batch["mask"]] for batch in batches])
        for name in ("features", "labels")
    )
    batches.clear()  # The solver needs the room.
    finite = np.isfinite(features).all(1)
    features, labels = features[finite], labels[finite]
    weights = np.ones(len(labels))
    if config.class_weights or config.balanced_sampling:
        own = labels if split.multi_label else labels.argmax(1)
        weights = weighting.example_weights(dataclasses.replace(split, labels=own))
    spread = config.label_smoothing / (2 if split.multi_label else labels.shape[1])
    targets = labels * (1 - config.label_smoothing) + spread
    binary = split.multi_label or config.binary_cross_entropy
    kernel, bias = logistic_regression.fit(features, targets, weights, binary)
    averages = {id(weight): average for weight, average in trainer.step.updater.averages}
    for variable, value in ((layer.kernel, kernel), (layer.bias, bias)):
        variable.assign(value)
        averages.get(id(variable), variable).assign(value)
    objective, tensor = trainer.step.objective, keras.ops.convert_to_tensor
    for start in range(0, len(labels), 4096):
        part = slice(start, start + 4096)
        outputs = {"logits": tensor(features[part] @ kernel + bias)}
        losses, details = objective.score((None, tensor(labels[part])), outputs)
        objective.measure(Rows(details, losses, keras.ops.ones_like(losses)))


class _Polling(keras.callbacks.Callback):
    def __init__(self, fitting: Fitting, pipeline: Pipeline) -> None:
        super().__init__()
        self._fitting, self._pipeline = fitting, pipeline

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        self._pipeline.damage.check()
        self._fitting.interrupts.on_test_batch_end(batch)
