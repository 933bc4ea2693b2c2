"""Keeps count of the images that cannot be read."""

import threading
from collections.abc import Iterable

from kcv_train.data.splits.types import Split
from kcv_train.errors import UsageError
from kcv_train.utils import log


class Damage:
    """The unreadable records of a split that have been met so far, each counted once."""

    def __init__(self, split: Split, max_fraction: float) -> None:
        self._split = split
        self._max_fraction = max_fraction
        self._records: set[int] = set()
        self._lock = threading.Lock()  # The decoder reports from several threads.

    @property
    def records(self) -> set[int]:
        with self._lock:
            return set(self._records)

    @property
    def names(self) -> list[str]:
        return sorted(self._split.store.describe(record) for record in self.records)

    def add(self, records: Iterable[int]) -> None:
        """Counts records that were met, and warned about, before a run was resumed."""
        with self._lock:
            self._records.update(map(int, records))

    def report(self, record: int, reason: str) -> None:
        """Counts a record, with a warning the first time."""
        with self._lock:
            if record not in self._records:
                self._records.add(record)
                log.warn(
                    f"Skipping a damaged image, {self._split.store.describe(record)}: {reason}"
                )

    def check(self) -> None:
        """Raises `UsageError` if more of the split is damaged than is allowed, or all of it."""
        count, total = len(self._records), len(self._split)
        if count and (count / total > self._max_fraction or count >= total):
            raise UsageError(
                f"At least {count:,} of the {total:,} images in the {self._split.name} split "
                f"cannot be read, such as {self.names[0]}. `kcv-train check` lists them all. "
                f"Repair or remove them, or raise --max_damaged_fraction ({self._max_fraction:g})."
            )
