"""Finds the problems of a dataset before training starts."""

import contextlib
import dataclasses

import numpy as np

from kcv_train.config import Config
from kcv_train.data.check import duplicates, range_check
from kcv_train.data.check.findings import Entry, Findings
from kcv_train.data.check.image_scan import ImageScan
from kcv_train.data.splits import classes, summary
from kcv_train.data.splits.balance import class_counts, class_warnings
from kcv_train.data.splits.names import USED_SPLITS
from kcv_train.data.splits.opening import open_splits, stored_parts
from kcv_train.data.splits.stored import Part
from kcv_train.data.splits.types import Split, Splits
from kcv_train.data.stores.shard_stores import ScannedStore
from kcv_train.errors import UsageError
from kcv_train.utils import log
from kcv_train.utils.text import plural


def check(config: Config) -> Findings:
    """Decodes every image that `config` names, and changes no file of the data.

    Raises:
        UsageError: The data cannot be opened at all, so there is nothing to report on.
    """
    with log.recording() as reading_warnings:
        parts = stored_parts(config)
        stored = _splits_to_report(parts, config)
    summary.show(lines := summary.lines(parts.values(), stored))
    notes, errors = [], []
    try:
        with log.muted():  # The readers have logged all this already.
            run = open_splits(config)
    except UsageError as error:
        run = None
        errors.append(str(error))
    scan = ImageScan(stored, config.pixel_range)
    members = {name: scan.within(name) for name in stored}
    used = dict(members)
    if run and "validation" not in stored:
        if "test" in stored:
            used["validation"] = used.pop("test")
            notes.append("With no validation split, the test split is used for validation.")
        else:
            held = np.isin(scan.rows["position"], run.validation.records) & members["train"]
            used |= {"train": members["train"] & ~held, "validation": held}
            notes.append(
                f"With no validation split, training holds out {plural(held.sum(), 'image')}."
            )
    # The limit on damage holds for each split as a run reads it, so for a held-out part too.
    read = {
        name: getattr(run, name) if run else stored[name] for name in USED_SPLITS if name in used
    }
    for name, split in read.items():
        errors += _damage_errors(name, len(split), int(used[name].sum()), config)
    counts = {name: scan.class_counts(chosen) for name, chosen in used.items()}
    digests = scan.rows["digest"]
    group_ids = duplicates.find_groups(digests, scan.rows["thumbnail"])
    groups = _groups(group_ids)
    return Findings(
        classes=scan.class_names,
        splits={name: int(chosen.sum()) for name, chosen in members.items()},
        class_counts={name: scan.class_counts(chosen) for name, chosen in members.items()},
        sizes={
            side: _min_median_max(scan.rows[side]) for side in ("width", "height") if len(digests)
        },
        unreadable=scan.unreadable,
        blank=scan.entries(scan.rows["blank"]),
        exact_duplicates=[scan.entries(group) for group in _groups(digests)],
        near_duplicates=[scan.entries(g) for g in groups if np.ptp(digests[g])],
        label_conflicts=[scan.entries(g) for g in groups if np.ptp(scan.rows["label"][g])],
        leaks=_leaks(scan, group_ids, used, members),
        summary=lines,
        reading_warnings=reading_warnings,
        notes=notes,
        warnings=[
            *range_check.of_split(next(iter(stored.values())), config.pixel_range),
            *class_warnings(scan.class_names, counts),
        ],
        errors=errors,
    )


def _splits_to_report(parts: dict[str, Part], config: Config) -> dict[str, Split]:
    """Returns the stored splits, even if one has a class that training lacks."""
    with contextlib.suppress(UsageError):
        return classes.label(parts, config)
    # With no split named "train", the class list is that of them all.
    found = classes.label({f"stored {name}": part for name, part in parts.items()}, config)
    return {name: dataclasses.replace(found[f"stored {name}"], name=name) for name in parts}


def _damage_errors(name: str, total: int, usable: int, config: Config) -> list[str]:
    damaged, limit = total - usable, config.max_damaged_fraction
    if not usable:
        return [f"No image of the {name} split is readable."]
    if damaged / total <= limit:
        return []
    return [
        f"{damaged:,} of the {total:,} {name} images are unreadable, which is over the limit of "
        f"{limit * 100:g}%. Repair or remove them, or raise --max_damaged_fraction."
    ]


def _min_median_max(values: np.ndarray) -> dict[str, int]:
    return {"min": int(values.min()), "median": int(np.median(values)), "max": int(values.max())}


def _groups(keys: np.ndarray) -> list[np.ndarray]:
    """Returns the positions of each key that occurs more than once, in order of the first."""
    _, inverse, counts = np.unique(keys, return_inverse=True, return_counts=True)
    repeated = np.flatnonzero(counts[inverse] > 1)
    order = repeated[np.argsort(inverse[repeated], kind="stable")]
    groups = np.split(order, np.cumsum(counts[counts > 1]))[:-1]
    return sorted(groups, key=lambda group: group[0])


def _leaks(
    scan: ImageScan,
    group_ids: np.ndarray,
    used: dict[str, np.ndarray],
    members: dict[str, np.ndarray],
) -> list[tuple[Entry, Entry]]:
    if "train" not in used:
        return []
    trained = np.flatnonzero(used["train"])
    copies = np.full(len(group_ids), -1)
    copies[group_ids[trained]] = trained
    evaluated = np.zeros(len(group_ids), bool)
    for name in used.keys() & {"validation", "test"}:
        evaluated |= used[name]
    leaked = np.flatnonzero(evaluated & (copies[group_ids] >= 0))
    entries = [
        entry._replace(split="held out") if held else entry
        for entry, held in zip(scan.entries(leaked), members["train"][leaked], strict=True)
    ]
    return list(zip(entries, scan.entries(copies[group_ids[leaked]]), strict=True))


def quick_check(splits: Splits, config: Config) -> list[str]:
    """Logs what can be told about a run's data from a few of its images; returns the warnings."""
    train, validation = splits.train, splits.validation
    present = splits.by_name()
    counts = {name: n for name, split in present.items() if (n := class_counts(split)) is not None}
    warnings = range_check.of_split(train, config.pixel_range)
    warnings += class_warnings(train.class_names, counts)
    # Counting the records of shards leaves a key for the content of each.
    if isinstance(train.store, ScannedStore) and isinstance(validation.store, ScannedStore):
        trained = np.sort(train.store.keys()[train.records])
        keys = validation.store.keys()[validation.records]
        if leaked := np.count_nonzero(
            trained.take(trained.searchsorted(keys), mode="clip") == keys
        ):
            warnings.append(
                f"The training split seems to hold {leaked:,} of the validation images, which "
                "inflates the accuracy. `kcv-train check` names them."
            )
    for warning in warnings:
        log.warn(warning)
    return [*splits.warnings, *warnings]
