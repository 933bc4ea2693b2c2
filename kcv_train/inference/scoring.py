"""Runs a classifier over a split, through the evaluation pipeline that training validates with."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from kcv_train.config import Config
from kcv_train.data.pipeline.batches import Pipeline
from kcv_train.data.pipeline.damage import Damage
from kcv_train.data.splits.types import Split
from kcv_train.errors import advising_on_memory
from kcv_train.inference.classifier import Classifier
from kcv_train.inference.options import BATCH_SIZE
from kcv_train.inference.outputs import Collector, Predictions
from kcv_train.utils import log


@dataclasses.dataclass(frozen=True)
class Batch:
    """Consecutive examples. The rows of those that are not `readable` mean nothing."""

    records: np.ndarray
    readable: np.ndarray
    logits: np.ndarray
    labels: np.ndarray


def batches(
    classifier: Classifier, split: Split, batch_size: int, flip: bool, damage: Damage
) -> Iterator[Batch]:
    """Yields the split in storage order. With `flip`, logits are the mean over both mirrorings."""
    batch_size = min(batch_size, len(split))
    pipeline = Pipeline(split, Config(**classifier.preprocessing), batch_size, damage=damage)
    advice = f"A batch of {batch_size} does not fit in device memory. Lower --batch_size."
    for step, (images, labels, weights) in enumerate(pipeline.evaluation().as_numpy_iterator()):
        records = split.records[step * batch_size : (step + 1) * batch_size]
        with advising_on_memory(advice):
            logits = classifier.logits(images)
            if flip:
                logits = (logits + classifier.logits(images[:, :, ::-1])) / 2
        rows = len(records)
        yield Batch(records, weights[:rows] > 0, logits[:rows], labels[:rows])


def score(
    classifier: Classifier,
    split: Split,
    batch_size: int = BATCH_SIZE,
    flip: bool = False,
    *,
    damage: Damage | None = None,
) -> Predictions:
    """Returns the logits of every readable example.

    Args:
        damage: Counts the unreadable ones. By default they are an error only if all are.
    """
    names, multi_label = classifier.class_names, classifier.multi_label
    damage = damage or Damage(split, 1.0)
    # Only a stream, which cannot be labelled beforehand, may have a class list of its own.
    own = split.class_names
    columns = slice(None) if own == names else [names.index(name) for name in own]
    collector = Collector(split.records, names, multi_label)
    with log.ProgressBar("Scoring", len(split)) as bar:
        for batch in batches(classifier, split, batch_size, flip, damage):
            damage.check()
            good = batch.readable
            labels = np.zeros((good.sum(), len(names)), np.uint8)
            labels[:, columns] = batch.labels[good]
            positions = np.searchsorted(split.records, batch.records[good])
            collector.add(positions, batch.logits[good], labels)
            bar.update(len(good))
    return collector.predictions()
