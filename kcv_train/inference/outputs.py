"""A model's outputs for a split."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True)
class Predictions:
    """A row for each readable example, in storage order.

    Attributes:
        logits: float32 [examples, classes], before any temperature.
        labels: As in `Split.labels`: an index per example or, if `multi_label`, a row of 0 and 1.
        records: Each example's number in the split's store.
    """

    logits: np.ndarray
    labels: np.ndarray
    records: np.ndarray
    class_names: tuple[str, ...]
    multi_label: bool = False
