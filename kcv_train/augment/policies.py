"""The draws of timm's RandAugment, TrivialAugment, colour jitter and lighting, as lists of edits.

Each function depends on its seed and its arguments alone. `pillow_ops` applies the result.
"""

import enum
from collections.abc import Mapping
from typing import NamedTuple

import tensorflow as tf

from kcv_train.augment.stateless import uniform

#: The probability that a round of timm's RandAugment applies its op.
TIMM_RATE = 0.5
_TIMM_STDDEV = 0.05
_TRIVIAL_BINS = 31
# The principal components of ImageNet's colours, in levels. Each column is an eigenvector.
_EIGENVALUES = (55.46, 4.794, 1.148)
_EIGENVECTORS = ((-0.5675, 0.7192, 0.4009), (-0.5808, -0.0045, -0.8140), (-0.5836, -0.6948, 0.4203))


class Edit(enum.IntEnum):
    """Ops as Pillow defines them. The comments give the meaning of an op's amount."""

    NOTHING = 0
    AUTO_CONTRAST = 1
    EQUALIZE = 2
    INVERT = 3
    POSTERIZE = 4  # Bits kept.
    SOLARIZE = 5  # The level from which to invert.
    SOLARIZE_ADD = 6  # Levels added to those below 128.
    COLOR = 7  # This and the next three: a factor, where 1 changes nothing.
    CONTRAST = 8
    BRIGHTNESS = 9
    SHARPNESS = 10
    HUE = 11  # Fraction of the colour wheel.
    ROTATE = 12  # Degrees anticlockwise, about the centre.
    SHEAR_X = 13  # Columns moved left per row.
    SHEAR_Y = 14  # Rows moved up per column.
    TRANSLATE_X = 15  # Columns moved left.
    TRANSLATE_Y = 16  # Rows moved up.


class Edits(NamedTuple):
    """What is done to each of N images, in order."""

    ops: tf.Tensor  # int32 [N, steps]
    amounts: tf.Tensor  # float32 [N, steps]


_ENHANCEMENTS = (Edit.COLOR, Edit.CONTRAST, Edit.BRIGHTNESS, Edit.SHARPNESS)
TIMM_OPS = tuple(op for op in Edit if op not in (Edit.NOTHING, Edit.HUE))
TRIVIAL_OPS = tuple(op for op in Edit if op not in (Edit.INVERT, Edit.SOLARIZE_ADD, Edit.HUE))


def timm(
    seed: tf.Tensor, count: int, size: tuple[int, int], rounds: int, magnitude: float, rate: float
) -> Edits:
    """Draws `rand-mM-nN-pP-mstd0.5-inc1`, where M is ten times `magnitude`."""
    pick, sign, coin = tf.unstack(uniform(seed, [3, count, rounds]))
    normal = tf.random.stateless_normal(
        [count, rounds], seed + 1, magnitude, _TIMM_STDDEV, alg="philox"
    )
    strength = tf.clip_by_value(normal, 0.0, 1.0)
    signed = tf.where(sign < 0.5, -strength, strength)
    amounts = {
        Edit.POSTERIZE: 4 - tf.floor(4 * strength),
        Edit.SOLARIZE: 256 - tf.floor(256 * strength),
        Edit.SOLARIZE_ADD: tf.floor(110 * strength),
        **dict.fromkeys(_ENHANCEMENTS, 1 + 0.9 * signed),
        Edit.ROTATE: 30 * signed,
        **dict.fromkeys((Edit.SHEAR_X, Edit.SHEAR_Y), 0.3 * signed),
        Edit.TRANSLATE_X: 0.45 * size[1] * signed,
        Edit.TRANSLATE_Y: 0.45 * size[0] * signed,
    }
    return _chosen(tf.where(coin < rate, _pick(TIMM_OPS, pick), int(Edit.NOTHING)), amounts)


def trivial(seed: tf.Tensor, count: int) -> Edits:
    """Draws torchvision's `TrivialAugmentWide`: one op, at one of 31 strengths."""
    pick, sign, level = tf.unstack(uniform(seed, [3, count, 1]))
    steps = tf.floor(level * _TRIVIAL_BINS)
    strength, sign = steps / (_TRIVIAL_BINS - 1), tf.where(sign < 0.5, -1.0, 1.0)
    signed = sign * strength
    amounts = {
        Edit.POSTERIZE: 8 - tf.round(6 * strength),
        Edit.SOLARIZE: 255 - steps * (255 / (_TRIVIAL_BINS - 1)),
        **dict.fromkeys(_ENHANCEMENTS, 1 + 0.99 * signed),
        Edit.ROTATE: 135 * signed,
        **dict.fromkeys((Edit.SHEAR_X, Edit.SHEAR_Y), 0.99 * signed),
        **dict.fromkeys((Edit.TRANSLATE_X, Edit.TRANSLATE_Y), sign * tf.floor(32 * strength)),
    }
    return _chosen(_pick(TRIVIAL_OPS, pick), amounts)


def jitter_ops(color: float, hue: float) -> tuple[Edit, ...]:
    """Returns the ops that `jitter` draws."""
    ops = (Edit.BRIGHTNESS, Edit.CONTRAST, Edit.COLOR) if color > 0 else ()
    return (*ops, Edit.HUE) if hue > 0 else ops


def jitter(seed: tf.Tensor, count: int, color: float, hue: float) -> Edits:
    """Draws torchvision's `ColorJitter`: each of its ops once, in a random order."""
    choices = [int(op) for op in jitter_ops(color, hue)]
    ranks, spread = tf.unstack(2 * uniform(seed, [2, count, len(choices)]) - 1)
    ops = tf.gather(choices, tf.math.top_k(ranks, len(choices)).indices)
    return Edits(ops, tf.where(ops == int(Edit.HUE), hue * spread, 1 + color * spread))


def lighting(seed: tf.Tensor, count: int, stddev: float) -> tf.Tensor:
    """Returns [count, 3]: the levels that PCA lighting adds to each image's channels."""
    weights = tf.random.stateless_normal([count, 3], seed, 0.0, stddev, alg="philox")
    return tf.matmul(weights * _EIGENVALUES, _EIGENVECTORS, transpose_b=True)


def _pick(ops: tuple[Edit, ...], uniforms: tf.Tensor) -> tf.Tensor:
    return tf.gather([int(op) for op in ops], tf.cast(uniforms * len(ops), tf.int32))


def _chosen(ops: tf.Tensor, amounts: Mapping[Edit, tf.Tensor]) -> Edits:
    """Pairs each op with its own amount, or with 0 if it takes none."""
    none = tf.zeros(ops.shape)
    by_op = tf.stack([amounts.get(op, none) for op in Edit], axis=-1)
    return Edits(ops, tf.gather(by_op, ops, batch_dims=2))
