"""Boxes drawn as torchvision draws them: the first of ten tries that fits."""

import math
from typing import NamedTuple

import tensorflow as tf

from kcv_train.augment.stateless import uniform

_TRIES = 10
_ERASED_AREA = (0.02, 0.33)
_ERASED_ASPECT = (1 / 3.3, 1 / 0.3)


class Tries(NamedTuple):
    """What can be drawn for N boxes before the sizes of their images are known."""

    sides: tf.Tensor  # float32 [N, tries, 2]: height and width, divided by sqrt(image area).
    offsets: tf.Tensor  # float32 [N, 2]: top and left, as fractions of their largest values.


def tries(
    seed: tf.Tensor, count: int, area: tuple[float, float], aspect: tuple[float, float]
) -> Tries:
    """Samples area fractions uniformly, and aspect ratios (width / height) log-uniformly."""
    drawn = uniform(seed, [count, _TRIES + 1, 2])
    areas = area[0] + drawn[:, 1:, :1] * (area[1] - area[0])
    logs = math.log(aspect[0]) + drawn[:, 1:, 1:] * math.log(aspect[1] / aspect[0])
    return Tries(tf.sqrt(areas * tf.exp(logs * [-1.0, 1.0])), drawn[:, 0])


def crops(drawn: Tries, sizes: tf.Tensor, aspect: tuple[float, float]) -> tf.Tensor:
    """Returns int32 [N, 4]: top, left, bottom and right, in images of `sizes`, [N, 2].

    Where no try fits, the crop is the largest central one with an aspect in the range.
    """
    boxes, found = _first_fit(drawn, sizes, sizes)
    sides = tf.cast(sizes, tf.float32)
    limits = tf.round(sides[:, ::-1] * [1 / aspect[0], aspect[1]])
    kept = tf.cast(tf.clip_by_value(limits, 1.0, sides), tf.int32)
    starts = (sizes - kept) // 2
    return tf.where(found[:, None], boxes, tf.concat([starts, starts + kept], 1))


def erasures(seed: tf.Tensor, count: int, size: tuple[int, int], probability: float) -> tf.Tensor:
    """Returns int32 [count, 4]: the box to erase from each image, or an empty one."""
    sizes = tf.tile([size], [count, 1])
    boxes, found = _first_fit(tries(seed, count, _ERASED_AREA, _ERASED_ASPECT), sizes, sizes - 1)
    erased = found & (uniform(seed + 1, [count]) < probability)
    return tf.where(erased[:, None], boxes, 0)


def _first_fit(drawn: Tries, sizes: tf.Tensor, largest: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns boxes, and whether any try had sides from 1 to `largest`."""
    roots = tf.sqrt(tf.reduce_prod(tf.cast(sizes, tf.float32), axis=1))
    sides = tf.cast(drawn.sides * roots[:, None, None] + 0.5, tf.int32)
    fits = tf.reduce_all((sides > 0) & (sides <= largest[:, None]), axis=2)
    first = tf.reduce_min(tf.where(fits, tf.range(_TRIES), _TRIES - 1), axis=1)
    kept = tf.gather(sides, first, batch_dims=1)
    room = sizes - kept
    starts = tf.minimum(tf.cast(drawn.offsets * tf.cast(room + 1, tf.float32), tf.int32), room)
    return tf.concat([starts, starts + kept], 1), tf.reduce_any(fits, axis=1)
