"""Counts the images of each class, and warns of empty, tiny and imbalanced classes."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from kcv_train.utils.text import plural, some

if TYPE_CHECKING:
    from kcv_train.data.splits.types import Split

#: A class with fewer training images than this is tiny.
_TINY = 5
#: The ratio of the largest class to the smallest from which the data is imbalanced.
_IMBALANCE = 3


def class_counts(split: "Split") -> np.ndarray | None:
    """Returns each class's image count, or None for a stream, whose labels are not known."""
    if split.labels is None:
        return None
    if split.multi_label:
        return split.labels.astype(np.int32).sum(axis=0)
    return np.bincount(split.labels, minlength=len(split.class_names))


def imbalance(counts: np.ndarray) -> float:
    """Returns the size of the largest class over that of the smallest one that has images."""
    return float(counts.max() / counts[counts > 0].min()) if counts.any() else 1.0


def class_warnings(names: Sequence[str], counts: Mapping[str, np.ndarray]) -> list[str]:
    """Returns warnings about the classes, given each split's count of images per class."""
    if "train" not in counts:
        return []
    train, found = counts["train"], []

    def warn(chosen: np.ndarray, problem: str) -> None:
        if indices := np.flatnonzero(chosen).tolist():
            listed = some([names[index] for index in indices])
            found.append(f"{plural(len(indices), 'class')} with {problem}: {listed}.")

    warn(train == 0, "no training images")
    warn((train > 0) & (train < _TINY), f"fewer than {_TINY} training images")
    if "validation" in counts:
        warn((train > 0) & (counts["validation"] == 0), "no validation images")
    if imbalance(train) >= _IMBALANCE:
        largest, smallest = int(train.argmax()), int(np.where(train > 0, train, np.inf).argmin())
        found.append(
            f"The classes are imbalanced, {imbalance(train):.1f} to 1: {names[largest]} has "
            f"{train[largest]:,} training images and {names[smallest]} has {train[smallest]:,}. "
            "--class_weights or --balanced_sampling corrects for that."
        )
    return found
