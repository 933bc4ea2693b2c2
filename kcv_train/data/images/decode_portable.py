"""Image files to upright RGB pixels, in TensorFlow's stock operations only, for a SavedModel."""

import functools

import tensorflow as tf

from kcv_train.data.images import headers
from kcv_train.data.images.pillow_decode import BACKGROUND


def decode(data: tf.Tensor) -> tf.Tensor:
    """Returns uint8 [H, W, 3] for one file, with transparency shown over white."""
    found = headers.read(data[None])
    jpeg, png = (tf.strings.substr(data, 0, 2) == magic for magic in (b"\xff\xd8", b"\x89P"))
    decoders = [
        lambda: _opaque(tf.io.decode_image(data, expand_animations=False)),
        lambda: tf.io.decode_jpeg(data, 3, dct_method="INTEGER_ACCURATE"),
        lambda: _opaque(tf.io.decode_png(data, 4)),
    ]
    pixels = tf.switch_case(tf.where(jpeg, 1, tf.where(png, 2, 0)), decoders)
    turns = [functools.partial(_upright, pixels, orientation) for orientation in range(1, 9)]
    return tf.ensure_shape(tf.switch_case(found.orientations[0] - 1, turns), [None, None, 3])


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
