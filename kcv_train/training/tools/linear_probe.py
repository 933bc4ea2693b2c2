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

from kcv_train.config import FIXED, Config
from kcv_train.data.pipeline import weighting
from kcv_train.data.pipeline.batches import Pipeline
from kcv_train.data.pipeline.damage import Damage
from kcv_train.data.splits.opening import subset
from kcv_train.data.splits.types import Split
from kcv_train.training.engine.objective import ExampleOutputs
from kcv_train.training.engine.trainer import Trainer
from kcv_train.training.fitting import Fitting
from kcv_train.training.tools import logistic_regression
from kcv_train.utils import fs, log

_MOST_VALUES = 2 * 10**8  # Of features and labels: 0.8 GB, which the solver copies twice.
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
        digest = hashlib.sha256(json.dumps([*same, self._job.hosts.count]).encode()).hexdigest()
        self._prefix = f"features-{digest[:12]}-"

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        job = self._job
        if epoch:
            self.on_train_end()
        elif not job.state.step:
            fit_classifier(job.config, self._split, self._trainer, self._features())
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

    def _pipeline(self) -> Pipeline:
        job, split, hosts = self._job, self._split, self._job.hosts
        batch = job.plan.global_batch_size
        most = min(
            _MOST_VALUES // sum(self._layer.kernel.shape), job.plan.scope.most_probe_batches * batch
        )
        if len(split) > most:
            log.info(f"The probe uses {most:,} of the {len(split):,} training images.")
        sample, config = spread_over(split, most), job.config.replace(cache="none")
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
            batches.append(chunk_of(examples))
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


def chunk_of(examples: ExampleOutputs) -> Chunk:
    """Keeps what `fit_classifier` needs of an evaluated batch."""
    return {
        "mask": examples.mask > 0,
        **{name: examples.details[name] for name in ("features", "labels")},
    }


def spread_over(split: Split, most: int) -> Split:
    """Returns an even sample of at most so many examples."""
    if len(split) <= most:
        return split
    return subset(split, np.arange(most) * len(split) // most)


def fit_classifier(config: Config, split: Split, trainer: Trainer, batches: list[Chunk]) -> None:
    """Sets the last layer from the examples of `split`, and adds their scores to the metrics."""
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
        objective.measure(ExampleOutputs(details, losses, keras.ops.ones_like(losses)))


class _Polling(keras.callbacks.Callback):
    def __init__(self, fitting: Fitting, pipeline: Pipeline) -> None:
        super().__init__()
        self._fitting, self._pipeline = fitting, pipeline

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        self._pipeline.damage.check()
        self._fitting.interrupts.on_test_batch_end(batch)
