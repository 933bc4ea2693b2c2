"""Accuracy, loss and calibration of a model's predictions."""

import math
from typing import Any

import numpy as np
from scipy import special

from kcv_train.inference.outputs import Predictions
from kcv_train.utils import large_arrays

#: Equal ranges of confidence in which calibration is measured.
BINS = 15
_Z95 = 1.959963984540054


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def probabilities(logits: np.ndarray, multi_label: bool, temperature: float = 1.0) -> np.ndarray:
    scaled = np.asarray(logits, np.float64) / temperature
    return special.expit(scaled) if multi_label else np.exp(log_softmax(scaled))


def wilson_interval(hits: int, count: int) -> list[float]:
    """Returns the 95% Wilson score interval of a proportion."""
    center = hits + _Z95**2 / 2
    radius = _Z95 * math.sqrt(hits * (count - hits) / count + _Z95**2 / 4)
    low, high = ((center + side * radius) / (count + _Z95**2) for side in (-1, 1))
    return [low if hits else 0.0, high if hits < count else 1.0]


def cross_entropy(
    predictions: Predictions, temperature: float = 1.0, smoothing: float = 0.0, binary: bool = False
) -> float:
    """Returns the mean loss. A `binary` one, as for multi-label data, is the mean over classes."""
    total = 0.0
    for logits, truth in predictions.blocks():
        logits /= temperature
        outcomes = 2 if predictions.multi_label else truth.shape[1]
        targets = truth * (1 - smoothing) + smoothing / outcomes
        if binary or predictions.multi_label:
            total += (np.logaddexp(0, logits) - targets * logits).mean(1).sum()
        else:
            total -= (targets * log_softmax(logits)).sum()
    return float(total / len(predictions.labels))


def measure(predictions: Predictions, temperature: float = 1.0) -> dict[str, Any]:
    """Returns every metric; all are plain Python values but `confusion_cells`.

    `loss` is the plain cross-entropy of the logits. The temperature changes only
    `calibrated_loss`, `calibration_error` and `reliability`.

    `confusion_cells` has a row of (true, predicted, examples) for each count above 0. For
    multi-label data it is (class, true, predicted, examples), at probability 0.5; an image
    is a top-k hit if one of its labels is among its k most probable classes; and `map`
    and `micro_f1` are added.
    """
    count, places = len(predictions.labels), ranks(predictions)
    top1, top5 = (int((places < k).sum()) for k in (1, 5))
    bins = reliability(predictions, temperature)
    before = bins if temperature == 1 else reliability(predictions, 1.0)
    return {
        "examples": count,
        "top1": top1 / count,
        "top1_interval": wilson_interval(top1, count),
        "top5": top5 / count,
        "top5_interval": wilson_interval(top5, count),
        "loss": (loss := cross_entropy(predictions)),
        "calibrated_loss": loss if temperature == 1 else cross_entropy(predictions, temperature),
        "calibration_error": _calibration_error(bins),
        "uncalibrated_error": _calibration_error(before),
        "reliability": bins,
        **(_multi_label_metrics if predictions.multi_label else _single_label_metrics)(predictions),
    }


def ranks(predictions: Predictions) -> np.ndarray:
    """Returns the place of each example's best label, from 0. A tie goes to the lower index."""
    found = []
    for logits, truth in predictions.blocks():
        best = np.where(truth, logits, -np.inf).argmax(1)[:, None]
        own = np.take_along_axis(logits, best, 1)
        ahead = (logits > own) | ((logits == own) & (np.arange(logits.shape[1]) < best))
        found.append(np.where(truth.any(1) & ~np.isnan(own[:, 0]), ahead.sum(1), np.inf))
    return np.concatenate(found)


def reliability(predictions: Predictions, temperature: float) -> list[dict[str, float]]:
    """Bins each example's top probability or, for multi-label data, every probability."""
    sums = np.zeros((3, BINS))
    for logits, truth in predictions.blocks():
        confidence = np.nan_to_num(probabilities(logits, predictions.multi_label, temperature))
        if not predictions.multi_label:
            chosen = logits.argmax(1)[:, None]
            confidence, truth = (
                np.take_along_axis(each, chosen, 1) for each in (confidence, truth)
            )
        bins = np.searchsorted(np.linspace(0, 1, BINS + 1)[1:-1], confidence.ravel())
        sums += [
            np.bincount(bins, each, BINS) for each in (None, confidence.ravel(), truth.ravel())
        ]
    return [
        {"confidence": confidence / count, "accuracy": hits / count, "count": int(count)}
        for count, confidence, hits in sums.T.tolist()
        if count
    ]


def _calibration_error(bins: list[dict[str, float]]) -> float:
    gaps = sum(abs(each["confidence"] - each["accuracy"]) * each["count"] for each in bins)
    return gaps / sum(each["count"] for each in bins)


def _fraction(part: Any, whole: Any) -> Any:
    return part / np.maximum(whole, 1)


def _per_class(
    names: tuple[str, ...], hits: np.ndarray, chosen: np.ndarray, support: np.ndarray
) -> list[dict[str, Any]]:
    columns = {
        "precision": _fraction(hits, chosen).tolist(),
        "recall": _fraction(hits, support).tolist(),
        "f1": _fraction(2 * hits, chosen + support).tolist(),
        "support": support.tolist(),
    }
    return [
        {"name": name, **{key: column[index] for key, column in columns.items()}}
        for index, name in enumerate(names)
    ]


def _mean_of_present(per_class: list[dict[str, Any]], key: str) -> float:
    values = [row[key] for row in per_class if row["support"]]
    return sum(values) / max(len(values), 1)


def _single_label_metrics(predictions: Predictions) -> dict[str, Any]:
    names, labels = predictions.class_names, predictions.labels
    chosen = np.concatenate([logits.argmax(1) for logits, _ in predictions.blocks()])
    pairs, counts = np.unique(np.stack([labels, chosen], 1), axis=0, return_counts=True)
    counted = (labels[labels == chosen], chosen, labels)
    per_class = _per_class(names, *(np.bincount(each, minlength=len(names)) for each in counted))
    return {
        "balanced_accuracy": _mean_of_present(per_class, "recall"),
        "f1": _mean_of_present(per_class, "f1"),
        "per_class": per_class,
        "confusion_cells": np.column_stack([pairs, counts]),
    }


def _multi_label_metrics(predictions: Predictions) -> dict[str, Any]:
    hits, chosen, support = counts = np.zeros((3, len(predictions.class_names)), np.int64)
    for logits, truth in predictions.blocks():
        counts += [(truth & (logits > 0)).sum(0), (logits > 0).sum(0), truth.sum(0)]
    absent = len(predictions.labels) - support
    rejected = absent - (chosen - hits)
    per_class = _per_class(predictions.class_names, hits, chosen, support)
    for row, precision in zip(per_class, _average_precisions(predictions), strict=True):
        row["average_precision"] = precision or 0.0
    sides = (support > 0).astype(int) + (absent > 0)
    balanced = (_fraction(hits, support) + _fraction(rejected, absent)) / sides
    cells = np.stack([rejected, chosen - hits, support - hits, hits], 1).reshape(-1, 2, 2)
    return {
        "balanced_accuracy": float(_fraction(balanced[support > 0].sum(), (support > 0).sum())),
        "map": _mean_of_present(per_class, "average_precision"),
        # Over all classes, as training logs it.
        "f1": sum(row["f1"] for row in per_class) / len(per_class),
        "micro_f1": float(_fraction(2 * hits.sum(), chosen.sum() + support.sum())),
        "per_class": per_class,
        "confusion_cells": np.column_stack([np.argwhere(cells), cells[cells > 0]]),
    }


def confusion_matrix(cells: np.ndarray, classes: int) -> np.ndarray:
    """Returns `confusion_cells` as `[true, predicted]`, or as `[class, true, predicted]`."""
    matrix = np.zeros((classes, classes) if cells.shape[1] == 3 else (classes, 2, 2), np.int32)
    matrix[tuple(cells[:, :-1].T)] = cells[:, -1]
    return matrix


def most_confused(cells: np.ndarray, most: int) -> list[list[int]]:
    """Returns the (true, predicted, examples) of the commonest mistakes."""
    wrong = cells[cells[:, 0] != cells[:, 1]]
    return wrong[np.argsort(-wrong[:, 2], kind="stable")[:most]].tolist()


def mean_average_precision(predictions: Predictions) -> float:
    present = [each for each in _average_precisions(predictions) if each is not None]
    return sum(present) / max(len(present), 1)


def _average_precisions(predictions: Predictions) -> list[float | None]:
    """A class without a positive example has None."""
    columns = map(large_arrays.columns_of, (predictions.labels, predictions.logits))
    return [
        _average_precision(truth > 0, scores) if truth.any() else None
        for truth, scores in zip(*columns, strict=True)
    ]


def _average_precision(truth: np.ndarray, scores: np.ndarray) -> float:
    """Returns the mean precision at the score of each positive, so that ties count together."""
    positives = np.sort(scores[truth])
    found = len(positives) - np.searchsorted(positives, positives)
    taken = len(scores) - np.searchsorted(np.sort(scores), positives)
    return float(_fraction((found / taken).sum(), len(positives)))
