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
from scipy import sparse

from kcv_train.config import FIXED, Config
from kcv_train.data.pipeline import weighting
from kcv_train.data.pipeline.batches import Pipeline
from kcv_train.data.pipeline.damage import Damage
from kcv_train.data.splits import label_rows
from kcv_train.data.splits.opening import subset
from kcv_train.data.splits.types import Split
from kcv_train.training.engine.objective import ExampleOutputs
from kcv_train.training.engine.trainer import Trainer
from kcv_train.training.fitting import Fitting
from kcv_train.training.tools import linear_discriminant, logistic_regression
from kcv_train.training.tools.probe_problem import Problem, Progress
from kcv_train.utils import fs, large_arrays, log

#: Beyond these, a logistic regression takes hours and its solver gigabytes.
_MOST_ITERATED_CLASSES, _MOST_ITERATED_WEIGHTS = 2048, 2_200_000
#: Of the features and the logits of each of a logistic regression's passes.
_MOST_VALUES = 2 * 10**8
#: Of the features of a discriminant analysis: 0.25 GB, which it copies twice.
_MOST_FEATURES = 2**26
_SECONDS_BETWEEN_SAVES = 60

Chunk = dict[str, np.ndarray]


class LinearProbe(keras.callbacks.Callback):
    """Does the epoch's work as it begins, and has `fit()` pass over its steps.

    Features go to the checkpoint folder as they come, so an interrupted probe goes on from there.
    """

    def __init__(self, fitting: Fitting, split: Split, damage: Damage) -> None:
        super().__init__()
        self._job, self._trainer, self._fitting = fitting.job, fitting.trainer, fitting
        self._split, self._damage = split, damage
        self._layer = fitting.trainer.network.get_layer("logits")
        record = self._job.record
        same = [[record.settings[name] for name in FIXED], record.data, vars(record.resolved)]
        digest = hashlib.sha256(
            json.dumps([*same, record.distillation, self._job.hosts.count]).encode()
        ).hexdigest()
        self._prefix = f"features-{digest[:12]}-"

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        job = self._job
        if epoch:
            self.on_train_end()
        elif not job.state.step:
            fit_classifier(job.config, self._split, self._trainer, self._features(), self._solving)
            self._fitting.timer.record_step()
            job.state.step = job.plan.steps_per_epoch
            self._trainer.skip_epoch(self.params["steps"])

    def on_train_end(self, logs: Any = None) -> None:
        def remove() -> None:  # The epoch's checkpoint has been written by now.
            for name in fs.names_in(self._job.folder.checkpoints):
                if name.startswith("features-"):
                    fs.remove(fs.join(self._job.folder.checkpoints, name))

        if self._job.hosts.is_chief:
            self._job.writer.do(remove)

    def _solving(self, step: str) -> None:
        if self._job.hosts.is_chief:
            self._fitting.progress.show(lambda: f"fitting the classifier, {step}")
        if self._job.hosts.count == 1:  # Hosts may need unequal numbers of passes.
            self._fitting.interrupts.poll()

    def _pipeline(self) -> Pipeline:
        job, split, hosts = self._job, self._split, self._job.hosts
        batch = job.plan.global_batch_size
        features, classes = self._layer.kernel.shape
        if _iterates(features, classes):
            most = _MOST_VALUES // (features + classes)
        else:  # Multi-label rows are kept as a bit per class.
            most = _MOST_FEATURES // (features + (classes // 32 if split.multi_label else 0))
        sample, config = with_every_class(split, most), job.config.replace(cache="none")
        sample = spread_over(sample, job.plan.scope.most_probe_batches * batch)
        if len(sample) < len(split):
            log.info(f"The probe uses {len(sample):,} of the {len(split):,} training images.")
        return Pipeline(
            sample, config, batch, host=hosts.index, hosts=hosts.count, damage=self._damage
        )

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

        def keep(examples: ExampleOutputs) -> None:
            batches.append(chunk_of(examples, self._split))
            self._fitting.timer.record_step()
            if self._job.hosts.is_chief:
                self._fitting.progress.show(
                    lambda: f"computing features, batch {len(batches)}/{steps}"
                )
            if time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                save()

        log.info("Epoch 1 fits the classifier alone, on features that are computed once.")
        if saved < steps:
            self._trainer.on_evaluated = keep
            try:
                self._trainer.evaluate(
                    pipeline.evaluation().skip(saved),
                    steps=steps - saved,
                    callbacks=[_Polling(self._fitting, pipeline)],
                    verbose=0,
                )
            finally:
                self._trainer.on_evaluated = None
                save()
        return batches

    def _path(self, first_batch: int) -> str:
        return fs.join(self._job.folder.checkpoints, f"{self._prefix}{first_batch}")

    def _stored(self) -> list[Chunk]:
        batches: list[Chunk] = []

        def following() -> bytes:
            return fs.read_if_exists(self._path(len(batches))) or b""

        while data := self._job.hosts.bytes_from_chief(following):
            try:
                stacks = dict(np.load(io.BytesIO(data)))
            except (zipfile.BadZipFile, ValueError, EOFError):
                break
            batches += [
                dict(zip(stacks, b, strict=True)) for b in zip(*stacks.values(), strict=True)
            ]
        return batches


def _iterates(features: int, classes: int) -> bool:
    return classes <= _MOST_ITERATED_CLASSES and features * classes <= _MOST_ITERATED_WEIGHTS


def chunk_of(examples: ExampleOutputs, split: Split) -> Chunk:
    """Keeps what `fit_classifier` needs of an evaluated batch."""
    labels = examples.details["labels"]
    return {
        "mask": examples.mask > 0,
        "features": examples.details["features"],
        "labels": np.packbits(labels > 0, 1) if split.multi_label else labels.argmax(1),
    }


def _take_examples(batches: list[Chunk], classes: int) -> tuple[np.ndarray, sparse.csr_array]:
    """Returns the usable features and labels. Empties the list, since the solver needs the room."""
    features, labels = [], []
    for batch in batches:
        usable = batch["mask"] & np.isfinite(batch["features"]).all(1)
        features.append(batch.pop("features")[usable])
        if (kept := batch.pop("labels")[usable]).ndim == 1:
            labels.append(label_rows.of(kept, None, classes))
        else:
            labels.append(sparse.csr_array(np.unpackbits(kept, 1, classes)))
    return np.concatenate(features), sparse.vstack(labels, "csr")


def with_every_class(split: Split, most: int) -> Split:
    """Returns an even sample of so many examples, and one more of each class that it lacks."""
    sample = spread_over(split, most)
    if sample is split or split.labels is None:
        return sample
    chosen = np.isin(split.records, sample.records)
    classes = len(split.class_names)
    rows = split.labels if split.multi_label else label_rows.of(split.labels, None, classes)
    by_class = sparse.csc_array(rows)
    lacking = (np.diff(by_class.indptr) > 0) & (np.diff(by_class[chosen].indptr) == 0)
    chosen[by_class.indices[by_class.indptr[:-1][lacking]]] = True
    return subset(split, chosen)


def spread_over(split: Split, most: int) -> Split:
    """Returns an even sample of at most so many examples."""
    if len(split) <= most:
        return split
    return subset(split, np.arange(most) * len(split) // most)


def fit_classifier(
    config: Config,
    split: Split,
    trainer: Trainer,
    batches: list[Chunk],
    progress: Progress = lambda _: None,
) -> None:
    """Sets the last layer from the examples of `split`, and adds their scores to the metrics."""
    layer = trainer.network.get_layer("logits")
    classes = len(split.class_names)
    features, rows = _take_examples(batches, classes)
    weights = np.ones(len(features))
    if config.class_weights or config.balanced_sampling:
        own = rows if split.multi_label else rows.indices
        weights = weighting.example_weights(dataclasses.replace(split, labels=own))
    floor = config.label_smoothing / (2 if split.multi_label else classes)
    binary = split.multi_label or config.binary_cross_entropy
    problem = Problem(features, rows, weights, binary, config.label_smoothing, floor)
    solver = logistic_regression if _iterates(*layer.kernel.shape) else linear_discriminant
    kernel, bias = solver.fit(problem, progress)
    objective, tensor = trainer.step.objective, keras.ops.convert_to_tensor
    for part in large_arrays.row_blocks(len(features), max(classes, 128)):
        progress("scoring")
        outputs = {"logits": tensor(features[part] @ kernel + bias)}
        losses, details = objective.score((None, tensor(rows[part].toarray(), "float32")), outputs)
        objective.measure(ExampleOutputs(details, losses, keras.ops.ones_like(losses)))
    averages = {id(weight): average for weight, average in trainer.step.updater.averages}
    for variable, value in ((layer.kernel, kernel), (layer.bias, bias)):
        variable.assign(value)
        averages.get(id(variable), variable).assign(value)


class _Polling(keras.callbacks.Callback):
    def __init__(self, fitting: Fitting, pipeline: Pipeline) -> None:
        super().__init__()
        self._fitting, self._pipeline = fitting, pipeline

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        self._pipeline.damage.check()
        self._fitting.interrupts.on_test_batch_end(batch)
