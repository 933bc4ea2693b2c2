"""From the settings to the splits that a run reads."""

import dataclasses
import hashlib
from typing import Any

import numpy as np
from scipy import sparse

from kcv_train.config import Config
from kcv_train.data.sources import detect
from kcv_train.data.sources.data_format import ReadOptions
from kcv_train.data.splits import balance, classes, holdout, summary
from kcv_train.data.splits.names import USED_SPLITS, canonical_split
from kcv_train.data.splits.stored import Part
from kcv_train.data.splits.types import Split, Splits
from kcv_train.errors import UsageError
from kcv_train.utils import large_arrays, log


def find_splits(config: Config) -> dict[str, Split]:
    """Returns every split as stored, on one class list. None is made and none is required."""
    parts = stored_parts(config)
    found = classes.label(parts, config)
    summary.show(summary.lines(parts.values(), found))
    return found


def open_splits(config: Config) -> Splits:
    """Returns the splits of a training run, holding out a part if no split validates."""
    with log.recording() as warnings:
        parts = stored_parts(config)
        splits = _for_training(parts, config)
    lines = summary.lines(parts.values(), splits.by_name())
    summary.show(lines)
    keys = tuple(part.keys for name, part in parts.items() if name in USED_SPLITS and part.keys)
    return dataclasses.replace(splits, summary=tuple(lines), warnings=tuple(warnings), keys=keys)


def _for_training(parts: dict[str, Part], config: Config) -> Splits:
    if "train" not in parts:
        raise _no_such_split(config, "train", parts)
    used = {name: part for name, part in parts.items() if name in USED_SPLITS}
    splits = _with_validation(parts, classes.label(used, config), config)
    if len(splits.train.class_names) < 2:
        raise UsageError(
            f"{_source(config)} has only the class {splits.train.class_names[0]!r}, and training "
            "needs two or more. Give the folder that holds all the classes, or say where the "
            "labels are with --label_file, --label_column or --label_pattern."
        )
    _warn_of_untrained_classes(splits)
    for name in [name for name in parts if name not in USED_SPLITS]:
        first = parts[name].store.describe(0)
        log.warn(f"The split {name!r} is not used: {parts[name].size:,} images, such as {first}.")
    return splits


def open_split(config: Config, name: str) -> Split:
    """Returns one split: the one that `open_splits` gives, or else the one stored by that name."""
    name, parts = canonical_split(name), stored_parts(config)
    split = _one_split(parts, name, config)
    summary.show(summary.lines(parts.values(), {name: split}))
    return split


def _one_split(parts: dict[str, Part], name: str, config: Config) -> Split:
    if name not in parts and not (name == "validation" and "train" in parts):
        raise _no_such_split(config, name, parts)
    found = classes.label({k: v for k, v in parts.items() if k in (*USED_SPLITS, name)}, config)
    if name not in ("train", "validation") or "train" not in parts:
        return found[name]
    if name == "train" and parts["train"].keys is None:
        return found[name]
    return getattr(_with_validation(parts, found, config), name)


def subset(split: Split, chosen: np.ndarray, name: str | None = None) -> Split:
    """Returns the examples that a mask or ascending positions choose."""
    labels = None if split.labels is None else split.labels[chosen]
    return dataclasses.replace(
        split, name=name or split.name, records=split.records[chosen], labels=labels
    )


def sample(split: Split, count: int) -> Split:
    """Returns up to `count` examples from all over a split, the same ones every time."""
    return subset(split, np.sort(np.random.default_rng(0).permutation(len(split))[:count]))


def identity(split: Split) -> Any:
    """Returns what a run records of a split, to know it again wherever it is moved."""
    digest = hashlib.sha256(split.store.fingerprint().encode())
    digest.update(split.records.tobytes())
    if isinstance(split.labels, sparse.csr_array):
        for rows in large_arrays.row_blocks(*split.labels.shape):
            digest.update(split.labels[rows].toarray().data)
    elif split.labels is not None:
        digest.update(split.labels.tobytes())
    found = {"examples": len(split), "fingerprint": digest.hexdigest()[:16]}
    return found | ({"sizes": sizes} if (sizes := split.store.sizes_digest()) else {})


def _source(config: Config) -> str:
    return config.data if isinstance(config.data, str) else "The data"


def _no_such_split(config: Config, name: str, parts: dict[str, Part]) -> UsageError:
    first = next(iter(parts))
    fix = f" To train on one of them, name it: --train_split {first}." if name == "train" else ""
    kind = "training" if name == "train" else repr(name)
    return UsageError(f"{_source(config)} has no {kind} split, only: {', '.join(parts)}.{fix}")


def stored_parts(config: Config) -> dict[str, Part]:
    """Returns the stored splits, after `train_split` and `validation_data` have had their say."""
    if config.data is None:
        raise UsageError("There is no data to read. Give --data PATH.")
    options = ReadOptions.of(config)
    parts = detect.read(config.data, config, options)
    if config.num_examples and not any(part.keys is None for part in parts.values()):
        raise UsageError(
            "`num_examples` is for a tf.data.Dataset; this data is counted. Remove it."
        )
    if config.train_split:
        name = canonical_split(config.train_split)
        if name not in parts:
            raise _no_such_split(config, name, parts)
        parts["train"] = parts.pop(name)
    if config.validation_data is not None:
        known = options.classes or parts.get("train", next(iter(parts.values()))).labels.names()
        options = options.for_other_data(config.validation_data, known)
        other = detect.read(config.validation_data, config, options, validates=True)
        name = next((name for name in ("validation", "test", "train") if name in other), "")
        parts["validation"] = other[name or next(iter(other))]
    order = [name for name in USED_SPLITS if name in parts]
    return {name: parts[name] for name in (*order, *parts)}


def _with_validation(parts: dict[str, Part], found: dict[str, Split], config: Config) -> Splits:
    train = found["train"]
    if "validation" in found:
        return Splits(train, found["validation"], found.get("test"))
    if "test" in found:
        log.info(
            "There is no validation split, so the test split validates and picks the best "
            "checkpoint. To keep it unseen, give --validation_data."
        )
        return Splits(train, dataclasses.replace(found["test"], name="validation"))
    keys = parts["train"].keys
    if keys is None or train.labels is None:
        raise UsageError("No part of a tf.data.Dataset can be held out. Give `validation_data`.")
    held = holdout.held_out(keys(), train.labels, config.validation_fraction)
    if not held.any():
        raise UsageError(
            f"{_source(config)} has no validation split and only one distinct image. Add more."
        )
    log.info(
        f"There is no validation split, so {held.sum():,} of {len(held):,} images are held out: "
        f"about {config.validation_fraction * 100:g}% of each class, chosen by content, so that "
        "duplicates stay together and the choice holds when images are added. "
        "--validation_fraction or --validation_data changes this."
    )
    return Splits(subset(train, ~held, name="train"), subset(train, held, name="validation"))


def _warn_of_untrained_classes(splits: Splits) -> None:
    """A declared class, or a number below the largest, is in the list even without images."""
    train, validation = map(balance.class_counts, (splits.train, splits.validation))
    if train is None or validation is None:
        return
    if untrained := np.flatnonzero((validation > 0) & (train == 0)).tolist():
        names = ", ".join(splits.train.class_names[index] for index in untrained[:5])
        log.warn(f"{len(untrained)} classes have validation but no training images: {names}.")
