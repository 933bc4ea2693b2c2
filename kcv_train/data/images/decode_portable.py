"""Image files to upright RGB pixels, in TensorFlow's stock operations only, for a SavedModel."""

import functools

import tensorflow as tf

from kcv_train.data.images import headers
from kcv_train.data.images.pillow_decode import BACKGROUND
from kcv_train.data.images.pixel_range import PixelRange


def decode(data: tf.Tensor, pixel_range: PixelRange | None = None) -> tf.Tensor:
    """Returns uint8 [H, W, 3] for one file, with transparency shown over white."""
    found = headers.read(data[None])
    jpeg, png = (tf.strings.substr(data, 0, 2) == magic for magic in (b"\xff\xd8", b"\x89P"))
    decoders = [
        lambda: _opaque(tf.io.decode_image(data, expand_animations=False)),
        lambda: tf.io.decode_jpeg(data, 3, dct_method="INTEGER_ACCURATE"),
        lambda: _opaque(tf.io.decode_png(data, 4)),
    ]
    choice = tf.where(jpeg, 1, tf.where(png, 2, 0))
    if pixel_range:
        decoders.append(lambda: _opaque(_deep_png(data, *pixel_range)))
        choice = tf.where(found.is_deep[0], 3, choice)
    pixels = tf.switch_case(choice, decoders)
    turns = [functools.partial(_upright, pixels, orientation) for orientation in range(1, 9)]
    return tf.ensure_shape(tf.switch_case(found.orientations[0] - 1, turns), [None, None, 3])


def _deep_png(data: tf.Tensor, low: float, high: float) -> tf.Tensor:
    colour, alpha = tf.split(tf.cast(tf.io.decode_png(data, 4, tf.uint16), tf.float32), [3, 1], 2)
    colour = tf.round((colour - low) * (255 / (high - low)))
    return tf.saturate_cast(tf.concat([colour, alpha // 256], 2), tf.uint8)


def _opaque(pixels: tf.Tensor) -> tf.Tensor:
    """Takes grey, RGB or RGBA."""
    channels = tf.shape(pixels)[2]
    colour = tf.cast(tf.gather(pixels, tf.minimum([0, 1, 2], channels - 1), axis=2), tf.float32)
    alpha = tf.where(channels == 4, tf.cast(pixels[..., -1:], tf.float32) / 255, 1.0)
    return tf.cast(BACKGROUND + alpha * (colour - BACKGROUND) + 0.5, tf.uint8)


def _upright(pixels: tf.Tensor, orientation: int) -> tf.Tensor:
    """EXIF's 5 to 8 are transposed; then each has its axes to reverse."""
    if orientation >= 5:
        pixels = tf.transpose(pixels, [1, 0, 2])
    axes = ([], [1], [0, 1], [0])[(orientation - 1) % 4]
    return tf.reverse(pixels, axes) if axes else pixels
