"""`kcv_train.data.load`: any dataset as batches for the user's own `fit()`."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from kcv_train.augment.sequence import Augment
from kcv_train.config import Config, Group, ignored, names_in
from kcv_train.data.check import range_check
from kcv_train.data.images.headers import RAW_MAGIC
from kcv_train.data.images.pillow_decode import open_image
from kcv_train.data.pipeline.batches import Pipeline
from kcv_train.data.pipeline.damage import Damage
from kcv_train.data.pipeline.order import Order
from kcv_train.data.splits.names import canonical_split
from kcv_train.data.splits.opening import open_split
from kcv_train.data.splits.types import Split
from kcv_train.errors import UsageError, did_you_mean
from kcv_train.utils import log

_GROUPS = (
    Group.SPLITS, Group.READING, Group.LAYOUT,
    Group.PIPELINE, Group.SAMPLING, Group.PREPROCESSING, Group.AUGMENTATION,
)  # fmt: skip
# Up to this many images and bytes, looking for damage beforehand takes a second or two.
_FEW_IMAGES, _FEW_BYTES = 10_000, 100e6


def load(
    path: Any,
    split: str = "train",
    image_size: int | tuple[int, int] = 224,
    batch_size: int = 64,
    seed: int = 0,
    *,
    augment: Augment | bool | None = None,
    shuffle: bool | None = None,
    **settings: Any,
) -> tf.data.Dataset:
    """Returns one pass of (images, labels) over a split, in any format that training reads.

    Images are float32 RGB in 0-255. Labels are one-hot, or mixed by CutMix or MixUp; the result's
    `class_names` names their columns. The last short batch is kept and damaged images are left
    out. Each iteration of a shuffled or augmented dataset draws a new order and new augmentation.

    Args:
        augment: True for the ImageNet recipe's augmentation, False for evaluation's resizing, or
            a function `augment(image, seed)` to replace the policy. By default only "train" is
            augmented.
        shuffle: By default only "train" is shuffled.
        **settings: Any of `Config`'s settings for data and augmentation, such as `resize_mode`.
    """
    split = canonical_split(split)
    augment = split == "train" if augment is None else augment
    shuffle = split == "train" if shuffle is None else shuffle
    _check_settings(settings, augment is not False, shuffle)
    config = Config(data=path, image_size=image_size, batch_size=batch_size, seed=seed, **settings)  # type: ignore[arg-type]
    _check_effect(settings, config, augment)
    examples = _without_damage(open_split(config, split), config)
    range_check.warn(examples, config.pixel_range)
    batches = Pipeline(examples, config, config.batch_size).passes(shuffle, augment)
    batches.class_names = list(examples.class_names)
    return batches


def _check_settings(settings: dict[str, Any], augmented: bool, shuffled: bool) -> None:
    known = (*names_in(*_GROUPS), "num_examples")
    for name in settings:
        if name not in known:
            hint = did_you_mean(name, known) or f" It takes {', '.join(known)}."
            raise UsageError(f"`load` has no setting `{name}`.{hint}")
        if name in names_in(Group.AUGMENTATION) and not augmented:
            raise UsageError(f"`{name}` would have no effect. Leave it out or pass augment=True.")
        if name in names_in(Group.SAMPLING) and not shuffled:
            raise UsageError(f"`{name}` would have no effect. Leave it out or pass shuffle=True.")


def _check_effect(settings: dict[str, Any], config: Config, augment: Augment | bool) -> None:
    """Refuses a setting that another one overrules."""
    reasons = ignored.find(config, [*settings, "augment"] if callable(augment) else settings)
    if augment and config.crop_style != "none":
        unused = settings.keys() & {"eval_crop", "eval_interpolation"}
        reasons |= dict.fromkeys(sorted(unused), "a random crop replaces it")
    for name, reason in reasons.items():
        if name not in ("validation_fraction", "randaugment_rounds"):  # Release 0.1.0 took these.
            raise UsageError(f"`{name}` would have no effect: {reason}. Leave it out.")
        log.warn(f"`{name}` has no effect: {reason}.")


def _without_damage(split: Split, config: Config) -> Split:
    """Takes the damaged images out of a small split, so that its number of batches is exact."""
    few = len(split) <= min(_FEW_IMAGES, _FEW_BYTES / max(split.store.mean_bytes, 1))
    if not few or split.labels is None:
        return split
    damage = Damage(split, config.max_damaged_fraction)
    order = Order(split, config, 32, len(split), shuffled=False, raw=True)
    batches = order.once(tf.data.Dataset.range(1))
    if batches.element_spec[1].dtype != tf.string:
        return split
    for records, files, _ in batches.as_numpy_iterator():
        for record, data in zip(records[records >= 0], files, strict=False):
            try:
                if not data.startswith(RAW_MAGIC):
                    open_image(data, at_least=1)
            except ValueError as error:
                damage.report(int(record), str(error))
        damage.check()
    good = ~np.isin(split.records, list(damage.records))
    return dataclasses.replace(split, records=split.records[good], labels=split.labels[good])
