"""Shows what is wrong with a dataset, before hours are spent on it."""

import contextlib
import dataclasses

import numpy as np

from kcv_train.config import Config
from kcv_train.data.check import duplicates
from kcv_train.data.check.findings import Entry, Findings
from kcv_train.data.check.image_scan import Survey
from kcv_train.data.splits import classes
from kcv_train.data.splits.balance import class_counts, class_warnings
from kcv_train.data.splits.opening import open_splits, stored_parts
from kcv_train.data.splits.types import Split, Splits
from kcv_train.data.stores.shard_stores import ScannedStore
from kcv_train.errors import UsageError
from kcv_train.utils import log
from kcv_train.utils.text import plural

_ROLES = ("train", "validation", "test")


def check(config: Config) -> Findings:
    """Decodes every image that `config` names, and changes no file of the data.

    Raises:
        UsageError: The data cannot be opened at all, so there is nothing to report on.
    """
    stored, notes, errors = _splits_to_report(config), [], []
    try:
        with log.muted():  # The readers have logged all this already.
            run = open_splits(config)
    except UsageError as error:
        run = None
        errors.append(str(error))
    survey = Survey(stored)
    members = {name: survey.within(name) for name in stored}
    roles = dict(members)
    if run and "validation" not in stored:
        if "test" in stored:
            roles["validation"] = roles.pop("test")
            notes.append("With no validation split, the test split validates.")
        else:
            held = np.isin(survey.rows["position"], run.validation.records) & members["train"]
            roles |= {"train": members["train"] & ~held, "validation": held}
            notes.append(
                f"With no validation split, training holds out {plural(held.sum(), 'image')}."
            )
    # The limit on damage holds for each split as a run reads it, so for a held-out part too.
    read = {role: getattr(run, role) if run else stored[role] for role in _ROLES if role in roles}
    for role, split in read.items():
        errors += _damage_errors(role, len(split), int(roles[role].sum()), config)
    counts = {role: survey.class_counts(chosen) for role, chosen in roles.items()}
    digests = survey.rows["digest"]
    leaders = duplicates.find_groups(digests, survey.rows["thumbnail"])
    groups = _groups(leaders)
    return Findings(
        classes=survey.class_names,
        splits={name: int(chosen.sum()) for name, chosen in members.items()},
        class_counts={name: survey.class_counts(chosen) for name, chosen in members.items()},
        sizes={side: _spread(survey.rows[side]) for side in ("width", "height") if len(digests)},
        unreadable=survey.unreadable,
        blank=survey.entries(survey.rows["blank"]),
        exact_duplicates=[survey.entries(group) for group in _groups(digests)],
        near_duplicates=[survey.entries(g) for g in groups if np.ptp(digests[g])],
        label_conflicts=[survey.entries(g) for g in groups if np.ptp(survey.rows["label"][g])],
        leaks=_leaks(survey, leaders, roles, members),
        notes=notes,
        warnings=class_warnings(survey.class_names, counts),
        errors=errors,
    )


def _splits_to_report(config: Config) -> dict[str, Split]:
    """Returns the stored splits, even if one has a class that training lacks."""
    parts = stored_parts(config)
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


def _spread(values: np.ndarray) -> dict[str, int]:
    return {"min": int(values.min()), "median": int(np.median(values)), "max": int(values.max())}


def _groups(keys: np.ndarray) -> list[np.ndarray]:
    """Returns the positions of each key that occurs more than once, in order of the first."""
    _, inverse, counts = np.unique(keys, return_inverse=True, return_counts=True)
    repeated = np.flatnonzero(counts[inverse] > 1)
    order = repeated[np.argsort(inverse[repeated], kind="stable")]
    groups = np.split(order, np.cumsum(counts[counts > 1]))[:-1]
    return sorted(groups, key=lambda group: group[0])


def _leaks(
    survey: Survey,
    leaders: np.ndarray,
    roles: dict[str, np.ndarray],
    members: dict[str, np.ndarray],
) -> list[tuple[Entry, Entry]]:
    if "train" not in roles:
        return []
    trained = np.flatnonzero(roles["train"])
    copies = np.full(len(leaders), -1)
    copies[leaders[trained]] = trained
    evaluated = np.zeros(len(leaders), bool)
    for role in roles.keys() & {"validation", "test"}:
        evaluated |= roles[role]
    leaked = np.flatnonzero(evaluated & (copies[leaders] >= 0))
    entries = [
        entry._replace(split="held out") if held else entry
        for entry, held in zip(survey.entries(leaked), members["train"][leaked], strict=True)
    ]
    return list(zip(entries, survey.entries(copies[leaders[leaked]]), strict=True))


def quick_check(splits: Splits) -> list[str]:
    """Logs what can be told about a run's data without reading an image; returns the warnings."""
    train, validation = splits.train, splits.validation
    named = {"train": train, "validation": validation, "test": splits.test}
    present = {name: split for name, split in named.items() if split is not None}
    sizes = ", ".join(f"{len(split):,} {name}" for name, split in present.items())
    kind = ", multi-label" if train.multi_label else ""
    log.info(f"Data: {sizes} images; {plural(len(train.class_names), 'class')}{kind}.")
    counts = {name: n for name, split in present.items() if (n := class_counts(split)) is not None}
    warnings = class_warnings(train.class_names, counts)
    # Counting the records of shards leaves a key for the content of each.
    if isinstance(train.store, ScannedStore) and isinstance(validation.store, ScannedStore):
        trained = np.sort(train.store.keys()[train.records])
        keys = validation.store.keys()[validation.records]
        if leaked := np.count_nonzero(
            trained.take(trained.searchsorted(keys), mode="clip") == keys
        ):
            warnings.append(
                f"The training split seems to hold {leaked:,} of the validation images, which "
                "flatters the accuracy. `kcv-train check` names them."
            )
    for warning in warnings:
        log.warn(warning)
    return warnings
