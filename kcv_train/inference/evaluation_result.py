"""What `evaluate` returns, as an object, as JSON and as text."""

import dataclasses
import functools
from typing import Any

import numpy as np

from kcv_train.inference import metrics
from kcv_train.utils.text import plural, printable

_MAX_LISTED, _MAX_PRINTED_MATRIX, _WORST = 30, 12, 10
#: With more classes the whole matrix would take gigabytes, so JSON has only its cells.
_MAX_JSON_MATRIX = 5000


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Evaluation:
    """A model's scores on some images. Accuracies are fractions. Printing it shows the tables.

    Attributes:
        examples: Images scored, which leaves out the `damaged` ones.
        split: The split's name, or "all" for data without splits. `scored` describes it.
        training_images: How many of them the model was trained on; None if that is unknown.
        top1_interval: The 95% Wilson interval of `top1`; likewise `top5_interval`.
        loss: As the model's run defined `val_loss`, which `loss_definition` spells out.
        cross_entropy: Without smoothing or temperature, so that models can be compared.
        f1: The mean over the classes. `map` and `micro_f1` are for multi-label models.
        calibration_error: The expected calibration error, after the temperature, over the bins of
            `reliability`. `uncalibrated_error` is the same before it.
        temperature_fitted_here: Whether the temperature was fitted on any of these images, which
            makes the calibrated scores optimistic. None if that is unknown.
        per_class: Each class's name, precision, recall, f1 and support.
        confusion_cells: The counts of `confusion` that are not 0, each after its indices.
    """

    examples: int
    top1: float
    top5: float
    top1_interval: list[float]
    top5_interval: list[float]
    split: str
    scored: str
    training_images: int | None
    image_size: tuple[int, int]
    flip: bool
    multi_label: bool
    loss: float
    loss_definition: str
    cross_entropy: float
    calibrated_cross_entropy: float
    balanced_accuracy: float
    f1: float
    map: float | None = None
    micro_f1: float | None = None
    temperature: float
    temperature_fitted_here: bool | None
    calibration_error: float
    uncalibrated_error: float
    damaged: list[str]
    reliability: list[dict[str, float]]
    per_class: list[dict[str, Any]]
    confusion_cells: np.ndarray

    @functools.cached_property
    def confusion(self) -> np.ndarray:
        """Counts, `[true, predicted]`; for multi-label, `[class, true, predicted]`."""
        return metrics.confusion_matrix(self.confusion_cells, len(self.per_class))

    def __repr__(self) -> str:
        shown = ("map", "f1") if self.multi_label else ("top1", "top5")
        scores = ", ".join(f"{name}={getattr(self, name):.4f}" for name in (*shown, "loss"))
        return f"Evaluation(split={self.split!r}, examples={self.examples}, {scores})"

    def __str__(self) -> str:
        return self.text()

    def json(self) -> dict[str, Any]:
        """Returns the object that `evaluate --json` prints: a key for each attribute."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        fits = self.multi_label or len(self.per_class) <= _MAX_JSON_MATRIX
        return values | {
            "image_size": [*self.image_size],
            "confusion": self.confusion.tolist() if fits else None,
            "confusion_cells": self.confusion_cells.tolist(),
        }

    def text(self, per_class: bool = False) -> str:
        """Returns what `evaluate` prints. Of many classes it lists only the worst."""
        sections = [_heading(self), _summary(self), _classes(self, per_class), _confusion(self)]
        return "\n\n".join("\n".join(map(printable, lines)) for lines in sections if lines)


def _table(rows: list[list[str]], left: int = 1) -> list[str]:
    """Aligns the first `left` columns to the left, and the others to the right."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    sides = [f"{'<' if place < left else '>'}{width}" for place, width in enumerate(widths)]
    return ["  ".join(map(format, row, sides)).rstrip() for row in rows]


def _heading(result: Evaluation) -> list[str]:
    size = "x".join(map(str, result.image_size))
    mirrored = ", each averaged with its mirror image" if result.flip else ""
    lines = [f"Scored {result.scored}: {plural(result.examples, 'image')} at {size}{mirrored}."]
    if result.damaged:
        lines.append(f"Left out: {plural(len(result.damaged), 'unreadable image')}.")
    if result.training_images:
        lines.append(f"The model was trained on {result.training_images:,} of them.")
    return lines


def _summary(result: Evaluation) -> list[str]:
    def accuracy(name: str, value: float, interval: list[float]) -> list[str]:
        return [name, f"{value:.2%}", f"95% interval {interval[0]:.2%} to {interval[1]:.2%}"]

    rows = [accuracy("Top-1", result.top1, result.top1_interval)]
    if result.multi_label:
        rows = [
            ["mAP", f"{result.map:.2%}", ""],
            ["F1", f"{result.f1:.2%}", f"mean over classes; {result.micro_f1:.2%} over all labels"],
            accuracy("Top class is a label", result.top1, result.top1_interval),
        ]
    elif len(result.per_class) > 5:
        rows.append(accuracy("Top-5", result.top5, result.top5_interval))
    rows.append(["Balanced accuracy", f"{result.balanced_accuracy:.2%}", ""])
    rows.append(["Loss", f"{result.loss:.4f}", f"{result.loss_definition}; no temperature"])
    if result.loss != result.cross_entropy:
        rows.append(["Plain cross-entropy", f"{result.cross_entropy:.4f}", "no temperature"])
    rows.append(["Calibration error", f"{result.calibration_error:.2%}", _calibration(result)])
    return _table(rows, left=3)


def _calibration(result: Evaluation) -> str:
    if result.temperature == 1:
        return "no temperature"
    caveat = {
        True: "; optimistic, since that was fitted on these images",
        None: "; optimistic if that was fitted on these images",
        False: "",
    }[result.temperature_fitted_here]
    before = f"{result.uncalibrated_error:.2%} before"
    return f"{before} temperature {result.temperature:.3g}{caveat}"


def _classes(result: Evaluation, per_class: bool) -> list[str]:
    chosen, title = result.per_class, []
    if not per_class and len(chosen) > _MAX_LISTED:
        chosen = [row for row in chosen if row["support"]]
        if len(chosen) > _MAX_LISTED:
            title = [f"The worst {_WORST} of {len(chosen):,} classes; --per_class lists all."]
            chosen = sorted(chosen, key=lambda row: (row["f1"], -row["support"]))[:_WORST]
    columns = {"Precision": "precision", "Recall": "recall", "F1": "f1"}
    columns |= {"AP": "average_precision"} if result.multi_label else {}
    rows = [
        [
            row["name"],
            *(f"{row[key]:.1%}" if row["support"] else "-" for key in columns.values()),
            f"{row['support']:,}",
        ]
        for row in chosen
    ]
    return title + _table([["Class", *columns, "Images"], *rows])


def _confusion(result: Evaluation) -> list[str]:
    if result.multi_label:
        return []
    names = [row["name"] for row in result.per_class]
    if len(names) <= _MAX_PRINTED_MATRIX:
        numbers = [f"({index})" for index in range(len(names))]
        rows = [
            [f"{number} {name}", *map(str, row)]
            for number, name, row in zip(numbers, names, result.confusion.tolist(), strict=True)
        ]
        return _table([["True \\ predicted", *numbers], *rows])
    rows = [
        [names[true], names[predicted], f"{count:,}"]
        for true, predicted, count in metrics.most_confused(result.confusion_cells, _WORST)
    ]
    return _table([["Most confused", "Predicted as", "Images"], *rows], left=2) if rows else []
