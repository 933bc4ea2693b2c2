"""Reduces a split's predictions to the metrics and examples that the page shows."""

from typing import Any

import numpy as np

from kcv_train.inference import metrics as measuring
from kcv_train.inference.outputs import Predictions

#: With more classes, the most confused pairs replace the matrix.
MATRIX_CLASSES = 20
_PAIRS, _MISTAKES, _SAMPLE, _LABELS = 20, 24, 12, 4


def summarize(predictions: Predictions, temperature: float) -> dict[str, Any]:
    """Returns JSON-able measures and examples. An example's "row" is its place in `predictions`."""
    measures = measuring.measure(predictions, temperature)
    confusion, raw = measures.pop("confusion", None), None
    if temperature != 1:
        raw = measuring.measure(predictions)
        raw = {name: raw.get(name) for name in ("calibration_error", "reliability")}
    logits, labels = predictions.logits, predictions.labels
    if predictions.multi_label:
        said, true = logits > 0, labels > 0
        # A label that was missed, against one that was wrongly added to the same image.
        swaps = (true & ~said).T.astype(np.float32) @ (said & ~true).astype(np.float32)
        wrong = (said != true).any(axis=1)
        certainty = np.where(true, -logits, logits).max(axis=1)
    else:
        swaps = np.array(confusion)
        np.fill_diagonal(swaps, 0)
        wrong = logits.argmax(axis=1) != labels
        certainty = _top_odds(logits, wrong, temperature)
    mistakes = np.flatnonzero(wrong)
    mistakes = mistakes[np.argsort(-certainty[mistakes], kind="stable")[:_MISTAKES]]
    sample = np.random.default_rng(0).permutation(len(labels))[:_SAMPLE]
    small = not predictions.multi_label and logits.shape[1] <= MATRIX_CLASSES
    return {
        "measures": measures,
        "uncalibrated": raw,
        "confusion": np.asarray(confusion).tolist() if small else None,
        "pairs": _pairs(swaps),
        "wrong": int(wrong.sum()),
        "mistakes": [_example(predictions, row, temperature) for row in mistakes.tolist()],
        "sample": [_example(predictions, row, temperature) for row in sample.tolist()],
    }


def _top_odds(logits: np.ndarray, rows: np.ndarray, temperature: float) -> np.ndarray:
    """Returns the log-odds of the top class in some rows: probabilities would tie at 1."""
    ordered = np.sort(np.nan_to_num(logits[rows]).astype(np.float64) / temperature, axis=1)
    odds = np.zeros(len(logits))
    odds[rows] = ordered[:, -1] - np.logaddexp.reduce(ordered[:, :-1], axis=1)
    return odds


def _pairs(swaps: np.ndarray) -> list[list[int]]:
    """Returns (label, prediction, images) for the largest counts."""
    labels, said = np.nonzero(swaps)
    counts = swaps[labels, said].astype(np.int64)
    largest = np.argsort(-counts, kind="stable")[:_PAIRS]
    return np.stack([labels, said, counts], axis=1)[largest].tolist()


def _example(predictions: Predictions, row: int, temperature: float) -> dict[str, Any]:
    """Lists (class, probability) for what was "said" and what was "labelled", errors first."""
    logits = predictions.logits[row]
    probabilities = measuring.probabilities(logits, predictions.multi_label, temperature)
    if predictions.multi_label:
        true = predictions.labels[row] > 0
        worst = np.argsort(np.where(true, logits, -logits), kind="stable")
        said, labelled = worst[logits[worst] > 0].tolist(), worst[true[worst]].tolist()
    else:
        said, labelled = [int(logits.argmax())], [int(predictions.labels[row])]

    def listed(these: list[int], others: list[int]) -> list[dict[str, Any]]:
        return [
            {"index": index, "probability": float(probabilities[index]), "agrees": index in others}
            for index in these[:_LABELS]
        ]

    return {
        "row": row,
        "right": said == labelled,
        "said": listed(said, labelled),
        "labelled": listed(labelled, said),
    }
