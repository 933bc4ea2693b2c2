"""Applies what `policies` chose, as Pillow would, in one compiled kernel."""

import functools
import math
from collections.abc import Callable

import tensorflow as tf

from kcv_train.augment import packed_pixels
from kcv_train.augment.policies import Edit, Edits

Colour = tuple[int, int, int]
_and, _shift = tf.bitwise.bitwise_and, tf.bitwise.right_shift


def apply(
    image: tf.Tensor,
    edits: Edits | None,
    lighting: tf.Tensor | None,
    possible: tuple[Edit, ...],
    fill: Colour,
    flip: tf.Tensor = False,
) -> tf.Tensor:
    """Mirrors uint8 [H, W, 3] if `flip`, makes its edits in order, and adds its lighting.

    Args:
        possible: The ops that may occur. No other is compiled.
        fill: The colour of the pixels that a geometric op leaves empty.
    """
    with tf.device("CPU:0"):
        return _apply(image, edits, lighting, possible, fill, tf.convert_to_tensor(flip))


@packed_pixels.kernel
def _apply(
    image: tf.Tensor,
    edits: Edits | None,
    lighting: tf.Tensor | None,
    possible: tuple[Edit, ...],
    fill: Colour,
    flip: tf.Tensor,
) -> tf.Tensor:
    rows = packed_pixels.from_image(image, flip)
    if edits is not None:
        rows = _in_order(rows, edits, possible, fill)
    if lighting is not None:
        rows = packed_pixels.pack(
            [one + lighting[n] for n, one in enumerate(packed_pixels.channels(rows))]
        )
    return packed_pixels.to_image(rows, image.shape)


def _in_order(rows: tf.Tensor, edits: Edits, possible: tuple[Edit, ...], fill: Colour) -> tf.Tensor:
    recolours = [op for op in _COLOUR_OPS if op in possible]
    moves = [op for op in possible if op >= Edit.ROTATE]
    # The geometric ops share a branch, after those of the colour ops. -1 is the default branch.
    numbers = dict.fromkeys(moves, len(recolours)) | {op: n for n, op in enumerate(recolours)}
    chosen = tf.gather([numbers.get(op, -1) for op in Edit], edits.ops)

    def edit(index: tf.Tensor, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        amount = edits.amounts[index]
        branches = [functools.partial(_COLOUR_OPS[op], rows, amount) for op in recolours]
        if moves:
            branches.append(functools.partial(_move, rows, edits.ops[index], amount, fill))
        return index + 1, tf.switch_case(chosen[index], branches, default=lambda: rows)

    return tf.while_loop(lambda index, _: index < edits.ops.shape[0], edit, (0, rows))[1]


def _truncated(planes: list[tf.Tensor]) -> tf.Tensor:
    """Packs channels, rounding down as Pillow does."""
    return packed_pixels.pack([one - 0.4999 for one in planes])


def _grey(rows: tf.Tensor) -> tf.Tensor:
    red, green, blue = packed_pixels.channels(rows, tf.int32)
    return tf.cast(_shift(red * 19595 + green * 38470 + blue * 7471 + 32768, 16), tf.float32)


def _blend(bases: list[tf.Tensor], rows: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    pairs = zip(bases, packed_pixels.channels(rows), strict=True)
    return _truncated([base + factor * (one - base) for base, one in pairs])


def _auto_contrast(rows: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
    return _truncated(packed_pixels.stretched(rows))


def _equalize(rows: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
    def brightest(counts: tf.Tensor) -> tf.Tensor:
        levels = tf.reduce_max(tf.where(counts > 0, tf.range(256), 0), axis=1)
        return tf.gather(counts, levels, batch_dims=1)

    return tf.reshape(packed_pixels.equalize(tf.reshape(rows, [-1]), brightest), rows.shape)


def _posterize(rows: tf.Tensor, bits: tf.Tensor) -> tf.Tensor:
    return _and(rows, (255 - _shift(255, tf.cast(bits, tf.int32))) * 0x010101)


def _solarize(rows: tf.Tensor, level: tf.Tensor) -> tf.Tensor:
    return packed_pixels.pack(
        [tf.where(one < level, one, 255 - one) for one in packed_pixels.channels(rows)]
    )


def _solarize_add(rows: tf.Tensor, levels: tf.Tensor) -> tf.Tensor:
    return packed_pixels.pack(
        [tf.where(one < 128, one + levels, one) for one in packed_pixels.channels(rows)]
    )


def _contrast(rows: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    mean = packed_pixels.reduced(tf.reduce_sum, _grey(rows)) / rows.shape.num_elements()
    return _blend([tf.floor(mean + 0.5)] * 3, rows, factor)


def _sharpness(rows: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    """Blends with a 3 x 3 smoothing whose centre weighs 5 of 13. The border stays as it is."""
    height, width = rows.shape
    if min(height, width) < 3:
        return rows
    near = [rows[y : height - 2 + y, x : width - 2 + x] for y in range(3) for x in range(3)]
    sums = zip(*(packed_pixels.channels(one, tf.int32) for one in near), strict=True)
    smooth = [tf.floor(tf.cast(sum(one) + 4 * one[4], tf.float32) / 13 + 0.5) for one in sums]
    return rows + tf.pad(_blend(smooth, near[4], factor) - near[4], [[1, 1], [1, 1]])


def _hue(rows: tf.Tensor, turn: tf.Tensor) -> tf.Tensor:
    """Rotates the hue of HSV, which is counted here in sixths."""
    red, green, blue = packed_pixels.channels(rows)
    value = tf.maximum(tf.maximum(red, green), blue)
    chroma = value - tf.minimum(tf.minimum(red, green), blue)
    not_red = tf.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    hue = tf.where(value == red, green - blue, not_red) / tf.maximum(chroma, 1) + 6 * turn

    def channel(own_hue: int) -> tf.Tensor:
        away = tf.abs(hue - own_hue - 6 * tf.floor((hue - own_hue) / 6 + 0.5))
        return value - chroma * tf.clip_by_value(away - 1, 0, 1)

    return packed_pixels.pack([channel(own_hue) for own_hue in (0, 2, 4)])


_COLOUR_OPS: dict[Edit, Callable[[tf.Tensor, tf.Tensor], tf.Tensor]] = {
    Edit.AUTO_CONTRAST: _auto_contrast,
    Edit.EQUALIZE: _equalize,
    Edit.INVERT: lambda rows, _: 0xFFFFFF - rows,
    Edit.POSTERIZE: _posterize,
    Edit.SOLARIZE: _solarize,
    Edit.SOLARIZE_ADD: _solarize_add,
    Edit.COLOR: lambda rows, factor: _blend([_grey(rows)] * 3, rows, factor),
    Edit.CONTRAST: _contrast,
    Edit.BRIGHTNESS: lambda rows, factor: _blend([0.0] * 3, rows, factor),
    Edit.SHARPNESS: _sharpness,
    Edit.HUE: _hue,
}


def _move(rows: tf.Tensor, op: tf.Tensor, amount: tf.Tensor, fill: Colour) -> tf.Tensor:
    """Follows each output pixel's centre back through a geometric op, and samples bilinearly."""
    height, width = rows.shape
    degrees, shear_x, shear_y, left, up = tf.unstack(tf.one_hot(op - int(Edit.ROTATE), 5) * amount)
    angle = degrees * (math.pi / 180)
    cos, sin = tf.cos(angle), tf.sin(angle)
    across = [cos, shear_x - sin, left + ((1 - cos) * width + sin * height) / 2]
    down = [shear_y + sin, cos, up + ((1 - cos) * height - sin * width) / 2]
    a, b, c, d, e, f = tf.unstack(packed_pixels.materialize(tf.stack(across + down))[0])
    y = tf.range(height, dtype=tf.float32)[:, None] + 0.5
    x = tf.range(width, dtype=tf.float32)[None, :] + 0.5
    x, y = a * x + b * y + c, d * x + e * y + f
    inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    x, y = tf.clip_by_value(x - 0.5, 0, width - 1), tf.clip_by_value(y - 0.5, 0, height - 1)
    return tf.where(inside, packed_pixels.sample(rows, x, y), int.from_bytes(bytes(fill), "little"))
