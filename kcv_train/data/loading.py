"""`kcv_train.data.load`: any dataset as batches for the user's own `fit()`."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from kcv_train.augment.sequence import Augment
from kcv_train.config import Config
from kcv_train.data.images.headers import RAW_MAGIC
from kcv_train.data.images.pillow_decode import open_image
from kcv_train.data.pipeline.batches import Pipeline
from kcv_train.data.pipeline.damage import Damage
from kcv_train.data.pipeline.order import Order
from kcv_train.data.splits.stored import canonical_split
from kcv_train.data.splits.types import Split
from kcv_train.errors import UsageError, did_you_mean

_READING = (
    "validation_data", "data_format", "train_split", "validation_fraction", "label_base",
    "class_names", "num_examples", "max_damaged_fraction", "cache", "resize_mode", "eval_crop",
    "eval_interpolation", "data_threads",
)  # fmt: skip
_SHUFFLING = ("balanced_sampling", "shuffle_buffer_mb")
_AUGMENTING = (
    "crop_style", "crop_area", "crop_aspect", "horizontal_flip", "vertical_flip", "rot90",
    "color_jitter", "hue_jitter", "pca_lighting", "augment_policy", "randaugment_rounds",
    "randaugment_magnitude", "randaugment_rate", "random_erasing", "cutmix_alpha", "mixup_alpha",
    "antialias",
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
    from kcv_train.data.splits.opening import open_split

    split = canonical_split(split)
    augment = split == "train" if augment is None else augment
    shuffle = split == "train" if shuffle is None else shuffle
    _check_settings(settings, augment is not False, shuffle)
    config = Config(data=path, image_size=image_size, batch_size=batch_size, seed=seed, **settings)  # type: ignore[arg-type]
    _check_effect(settings, config, augment)
    examples = _without_damage(open_split(config, split), config)
    batches = Pipeline(examples, config, config.batch_size).passes(shuffle, augment)
    batches.class_names = list(examples.class_names)
    return batches


def _check_settings(settings: dict[str, Any], augmented: bool, shuffled: bool) -> None:
    known = _READING + _SHUFFLING + _AUGMENTING
    for name in settings:
        if name not in known:
            hint = did_you_mean(name, known) or f" It takes {', '.join(known)}."
            raise UsageError(f"`load` has no setting `{name}`.{hint}")
        if name in _AUGMENTING and not augmented:
            raise UsageError(f"`{name}` would have no effect. Leave it out or pass augment=True.")
        if name in _SHUFFLING and not shuffled:
            raise UsageError(f"`{name}` would have no effect. Leave it out or pass shuffle=True.")


def _check_effect(settings: dict[str, Any], config: Config, augment: Augment | bool) -> None:
    """Refuses a setting that another one overrules."""
    strength = ("randaugment_magnitude", "randaugment_rate")
    policy, cropped = ("augment_policy", *strength), config.crop_style != "none"
    overruled = [
        (not cropped, ("crop_area", "crop_aspect", "antialias"), 'crop_style="none"'),
        (cropped and augment, ("eval_crop", "eval_interpolation"), "a random crop"),
        (callable(augment), policy, "your own `augment`"),
        (not config.randaugment_rounds, policy, "randaugment_rounds=0"),
        (config.augment_policy == "trivial", strength, 'augment_policy="trivial"'),
    ]
    for applies, names, cause in overruled:
        for name in names:
            if applies and name in settings:
                raise UsageError(f"`{name}` would have no effect with {cause}. Leave it out.")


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
