"""From image files to logits."""

from collections.abc import Iterator

import numpy as np

from kcv_train.data.check import range_check
from kcv_train.data.pipeline.damage import Damage
from kcv_train.data.splits.types import Split
from kcv_train.data.stores.image_paths import Listing
from kcv_train.inference import scoring
from kcv_train.inference.classifier import Classifier
from kcv_train.inference.options import BATCH_SIZE


class _Reasons(Damage):
    """Keeps each reason until the file's turn comes, instead of warning at once."""

    def __init__(self, split: Split) -> None:
        super().__init__(split, 1.0)
        self.reasons: dict[int, str] = {}

    def report(self, record: int, reason: str) -> None:
        self.reasons[record] = reason


def outcomes(
    classifier: Classifier,
    files: Listing,
    batch_size: int = BATCH_SIZE,
) -> Iterator[tuple[str, np.ndarray | str]]:
    """Yields each file's path with its logits, or with the reason why it cannot be read."""
    if not files.store.size:
        return
    split = files.split("files")
    range_check.warn(split, classifier.preprocessing["pixel_range"], given=False)
    damage = _Reasons(split)
    for batch in scoring.batches(classifier, split, batch_size, False, damage):
        for record, readable, logits in zip(
            batch.records.tolist(), batch.readable, batch.logits, strict=True
        ):
            reason = damage.reasons.pop(record, "unreadable")
            yield files.path(record), logits if readable else files.problems.get(record, reason)
