"""Results as tables on standard output: a row per epoch, and a row per class."""

from collections.abc import Mapping

import numpy as np

from kcv_train.inference.outputs import Predictions
from kcv_train.utils import log
from kcv_train.utils.text import printable

_COLUMNS = {
    "loss": "train_loss",
    "val_loss": "val_loss",
    "val_accuracy": "top1_acc",
    "val_top5_accuracy": "top5_acc",
    "val_map": "mAP",
    "val_f1": "F1",
}


class EpochTable:
    def __init__(self, epochs: int) -> None:
        self._epochs, self._begun = epochs, False

    def show(self, epoch: int, logs: Mapping[str, float]) -> None:
        cells = {
            "Epoch": f"{epoch + 1}/{self._epochs}",
            **{title: f"{logs[name]:.4f}" for name, title in _COLUMNS.items() if name in logs},
            "lr": f"{logs['learning_rate']:.3g}",
            "images/s": f"{logs['images_per_second']:.1f}",
        }
        titles, values = list(cells), list(cells.values())
        for row in [values] if self._begun else [titles, values]:
            log.result("".join(f"{cell:>11}" for cell in row))
        self._begun = True


def per_class(predictions: Predictions) -> str:
    """Returns the fraction of each class's images that are right, after a row for all of them."""
    logits, labels = predictions.logits, predictions.labels
    classes = np.arange(len(predictions.class_names))
    if predictions.multi_label:
        members, scores = labels.astype(bool), {"recall": logits > 0}
    else:
        members = labels[:, None] == classes
        ranks = np.argsort(np.argsort(-logits, axis=1, kind="stable"), axis=1)
        scores = {"top1_acc": ranks < 1, "top5_acc": ranks < 5}
    names = ["all", *map(printable, predictions.class_names)]
    width = max(map(len, ["Class", *names]))
    images = [len(labels), *members.sum(0)]
    lines = [f"{'Class':<{width}}" + "".join(f"{title:>11}" for title in ("Images", *scores))]
    for name, count, column in zip(names, images, (slice(None), *classes), strict=True):
        found = [right[:, column][members[:, column]] for right in scores.values()]
        cells = [str(count), *(f"{each.mean():.4f}" if each.size else "-" for each in found)]
        lines.append(f"{name:<{width}}" + "".join(f"{cell:>11}" for cell in cells))
    return "\n".join(lines)
