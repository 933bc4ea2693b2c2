"""Bilinear antialiased resizing, as `tf.image.resize` does it, but faster.

Only a pass down the columns vectorises, so the image is transposed between two such passes.
"""

import functools
import math

import tensorflow as tf

from kcv_train.augment import host, packed_pixels

# Shrinking by a factor s takes 2s taps. A kernel is compiled for each of these, when first needed.
_TAPS = (4, 5, 6)
# For fewer pixels than this, compiling would take longer than it saves.
_MIN_PIXELS = 96 * 96
# Between the passes, values are 16-bit integers with this many steps to a level.
_STEPS = 128


def resize(pixels: tf.Tensor, target: tf.Tensor, size: tuple[int, int]) -> tf.Tensor:
    """Resizes uint8 [H, W, 3] to `target`, which is at most `size`, and rounds it to uint8."""
    if size[0] * size[1] < _MIN_PIXELS:
        return resize_uncompiled(pixels, target)
    sides = tf.shape(pixels)[:2]

    def compiled(taps: int) -> tf.Tensor:
        """XLA compiles for one shape, so the image is padded to the largest with these taps."""
        height, width = (taps * side // 2 for side in size)
        lines = tf.reshape(pixels, [sides[0], -1])
        lines = tf.pad(lines, [[0, height - sides[0]], [0, 3 * (width - sides[1])]])
        with tf.device("CPU:0"):
            whole = _kernel(tf.ensure_shape(lines, [height, 3 * width]), sides, target, size, taps)
        return whole[: target[0], : target[1]]

    needed = tf.reduce_max(-(-2 * sides // target))
    return tf.switch_case(
        tf.maximum(needed - _TAPS[0], 0),
        [functools.partial(compiled, taps) for taps in _TAPS],
        default=lambda: resize_uncompiled(pixels, target),
    )


def resize_uncompiled(pixels: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
    """Like `resize`, for any factor."""
    for axis in range(2):
        height, width, _ = tf.unstack(tf.shape(pixels))
        column = tf.image.resize(
            tf.reshape(pixels, [height, 1, -1]), [target[axis], 1], antialias=True
        )
        pixels = tf.transpose(tf.reshape(column, [target[axis], width, 3]), [1, 0, 2])
    return host.to_uint8(pixels)


@packed_pixels.kernel
def _kernel(
    lines: tf.Tensor, sides: tf.Tensor, target: tf.Tensor, size: tuple[int, int], taps: int
) -> tf.Tensor:
    """Resizes the `sides` pixels at the top left of [H, 3W] to the top left of `size`."""
    height, width = size
    short = _down(lines, sides[0], target[0], height, taps)
    short = _stored(tf.cast(short * _STEPS + 0.5, tf.int16))
    # XLA does a transpose in the reshape that follows it. That is three times as fast for one that
    # splits an axis as for one that joins two, so both are followed by a split.
    split = (-1, math.gcd(short.shape[1], 8), height)
    columns = tf.reshape(_stored(tf.reshape(tf.transpose(short), split)), [-1, 3 * height])
    narrow = _down(columns, sides[1], target[1], width, taps)
    narrow = _stored(tf.cast(tf.cast(narrow / _STEPS + 0.5, tf.int32), tf.uint8))
    planes = _stored(tf.reshape(narrow, [3 * width, height]))
    return tf.reshape(_stored(tf.transpose(planes)), [height, width, 3])


def _stored(tensor: tf.Tensor) -> tf.Tensor:
    return packed_pixels.materialize(tensor)[0]


def _down(lines: tf.Tensor, old: tf.Tensor, new: tf.Tensor, count: int, taps: int) -> tf.Tensor:
    """Filters the first `old` lines into the first `new` of `count`, with a triangle."""
    old, new = tf.cast(old, tf.float32), tf.cast(new, tf.float32)
    centres = (tf.minimum(tf.range(count, dtype=tf.float32), new - 1) + 0.5) * (old / new) - 0.5
    reach = tf.maximum(old / new, 1.0)
    positions = tf.floor(centres - reach) + tf.range(1, taps + 1, dtype=tf.float32)[:, None]
    inside = tf.clip_by_value(positions, 0.0, old - 1)
    weights = tf.where(
        positions == inside, tf.maximum(reach - tf.abs(positions - centres), 0.0), 0.0
    )
    rows, weights = packed_pixels.materialize(
        tf.cast(inside, tf.int32), weights / tf.reduce_sum(weights, 0)
    )
    return sum(
        tf.cast(tf.gather(lines, rows[tap]), tf.float32) * weights[tap, :, None]
        for tap in range(taps)
    )
