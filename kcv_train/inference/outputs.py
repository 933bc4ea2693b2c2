"""A model's outputs for a split."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from kcv_train.utils import large_arrays


@dataclasses.dataclass(frozen=True)
class Predictions:
    """A row for each readable example, in storage order.

    Attributes:
        logits: float32 [examples, classes], before any temperature.
        labels: An index per example or, if `multi_label`, a row of 0 and 1.
        records: Each example's number in the split's store.
    """

    logits: np.ndarray
    labels: np.ndarray
    records: np.ndarray
    class_names: tuple[str, ...]
    multi_label: bool = False

    def blocks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields float64 logits and boolean label rows, in blocks small enough to copy.

        With many classes the arrays are mapped from a file, and only this keeps memory flat.
        """
        classes = len(self.class_names)
        for rows in large_arrays.row_blocks(len(self.labels), classes, self.logits, self.labels):
            labels = self.labels[rows]
            truth = labels > 0 if self.multi_label else labels[:, None] == np.arange(classes)
            yield self.logits[rows].astype(np.float64), truth


class Collector:
    """Gathers the predictions for a split's records, in any order."""

    def __init__(self, records: np.ndarray, names: tuple[str, ...], multi_label: bool) -> None:
        self._records, self._names, self._multi_label = records, names, multi_label
        count = len(records)
        self._logits = large_arrays.zeros(count, len(names), np.float32)
        self._labels = np.zeros(count, np.int64)
        if multi_label:
            self._labels = large_arrays.zeros(count, len(names), np.uint8)
        self._added = np.zeros(count, bool)

    def add(self, positions: np.ndarray, logits: np.ndarray, labels: np.ndarray) -> None:
        """`labels` has a row of 0 and 1 for each position."""
        self._logits[positions], self._added[positions] = logits, True
        self._labels[positions] = labels if self._multi_label else labels.argmax(1)
        large_arrays.release(self._logits, self._labels)

    def predictions(self) -> Predictions:
        """Call it once, at the end."""
        logits, labels = (
            large_arrays.keep_rows(each, self._added) for each in (self._logits, self._labels)
        )
        records = self._records[self._added]
        return Predictions(logits, labels, records, self._names, self._multi_label)
