"""Compares an export's probabilities with those of `predict`. NumPy only."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True)
class Limits:
    """What an export has to meet.

    Attributes:
        agreement: Minimum fraction of images with the same answer, counting near ties as the same.
        tie: Two answers nearly tie if `predict` gives one this fraction of the other's probability.
        difference: Limit on the mean over images of the largest difference in a probability.
    """

    agreement: float
    tie: float
    difference: float


FLOAT = Limits(agreement=0.99, tie=0.8, difference=0.01)
INT8 = Limits(agreement=0.9, tie=0.5, difference=0.15)


@dataclasses.dataclass(frozen=True)
class Agreement:
    """`same` and `close` are fractions of images; `close` also counts those that nearly tied."""

    same: float
    close: float
    mean_difference: float
    max_difference: float
    passes: bool


def compare(
    expected: np.ndarray, actual: np.ndarray, multi_label: bool, limits: Limits
) -> Agreement:
    """An answer is the top class or, with several labels, the set of classes at 0.5 and above."""
    if multi_label:
        alike = (expected >= 0.5) == (actual >= 0.5)
        tied = np.minimum(expected, 1 - expected) >= limits.tie * np.maximum(expected, 1 - expected)
        same, close = alike.all(1), (alike | tied).all(1)
    else:
        chosen = actual.argmax(1)
        same = chosen == expected.argmax(1)
        close = expected[np.arange(len(chosen)), chosen] >= limits.tie * expected.max(1)
    differences = np.abs(expected - actual).max(1)
    mean = float(differences.mean())
    passes = bool(close.mean() >= limits.agreement and mean <= limits.difference)  # False for NaN.
    return Agreement(
        float(same.mean()), float(close.mean()), mean, float(differences.max()), passes
    )
