"""Reads the format, size and orientation of a whole batch of image files, without decoding."""

import enum
from typing import NamedTuple

import tensorflow as tf

from kcv_train.data.images.pillow_decode import MAX_PIXELS

RAW_MAGIC = b"\x89kcvraw\n"
_RAW_DIGITS = 9
_RAW_HEADER = len(RAW_MAGIC) + 2 * _RAW_DIGITS
# Files with more segments before their pixels are left to Pillow.
_MAX_SEGMENTS = 512
# EXIF tags are stored in ascending order, and few come before the orientation.
_EXIF_TAGS = 64


class Kind(enum.IntEnum):
    """Which of TensorFlow's decoders reads a file as a viewer would."""

    RAW = 0
    PNG = 1
    TRANSPARENT_PNG = 2
    JPEG = 3
    NONE = -1


class Headers(NamedTuple):
    """What is known about N files. Where `kinds` is `Kind.NONE` the rest is harmless filler."""

    kinds: tf.Tensor  # int32 [N]
    sizes: tf.Tensor  # int32 [N, 2]: height and width as stored.
    orientations: tf.Tensor  # int32 [N]: EXIF's 1 to 8.
    has_end_marker: tf.Tensor  # bool [N]: whether the last bytes are a JPEG's end marker.
    is_deep: tf.Tensor  # bool [N]: whether it is a PNG of 16 bits.


def wrap_raw(pixels: tf.Tensor) -> tf.Tensor:
    """Makes a file of uint8 [H, W, 3], so that raw pixels travel as encoded images do."""
    sides = tf.strings.as_string(tf.shape(pixels)[:2], width=_RAW_DIGITS, fill="0")
    return tf.strings.join([RAW_MAGIC, sides[0], sides[1], tf.io.serialize_tensor(pixels)])


def unwrap_raw(data: tf.Tensor) -> tf.Tensor:
    pixels = tf.io.parse_tensor(tf.strings.substr(data, _RAW_HEADER, -1), tf.uint8)
    return tf.ensure_shape(pixels, [None, None, 3])


@tf.function(autograph=False)
def read(files: tf.Tensor) -> Headers:
    """Returns the headers of string [N]. No content makes it fail."""
    lengths = tf.cast(tf.strings.length(files), tf.int64)
    jpeg, png, raw = (
        tf.strings.substr(files, 0, len(magic)) == magic
        for magic in (b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n", RAW_MAGIC)
    )
    reached, frame_at, exif_at, keyed = _walk(files, lengths, jpeg, png)
    head = _bytes(files, lengths, tf.where(jpeg, frame_at, 0), _RAW_HEADER)
    sizes = tf.where(
        jpeg[:, None],
        _numbers(head[:, 5:9], 2),
        tf.where(
            png[:, None],
            _numbers(head[:, 16:24], 4),
            _numbers(head[:, len(RAW_MAGIC) :] - ord("0"), _RAW_DIGITS, base=10),
        ),
    )
    sizes = tf.where(png[:, None], sizes[:, ::-1], sizes)
    pixels = tf.reduce_prod(tf.clip_by_value(sizes, 0, MAX_PIXELS + 1), axis=1)
    # Only 8-bit greyscale and colour JPEGs qualify: CMYK has four components.
    plain_jpeg = (frame_at > 0) & (head[:, 4] == 8) & ((head[:, 9] == 1) | (head[:, 9] == 3))
    native = (raw | reached & (png | plain_jpeg)) & (pixels > 0) & (pixels <= MAX_PIXELS)
    png_kinds = tf.where(keyed | (head[:, 25] >= 4), int(Kind.TRANSPARENT_PNG), int(Kind.PNG))
    kinds = tf.where(jpeg, int(Kind.JPEG), tf.where(png, png_kinds, int(Kind.RAW)))
    return Headers(
        kinds=tf.where(native, kinds, int(Kind.NONE)),
        sizes=tf.cast(tf.where(native[:, None], sizes, 1), tf.int32),
        orientations=_orientations(files, lengths, exif_at),
        has_end_marker=_text(files, lengths, tf.maximum(lengths - 2, 0), 2) == b"\xff\xd9",
        is_deep=png & (head[:, 24] == 16),
    )


def _walk(files: tf.Tensor, lengths: tf.Tensor, jpeg: tf.Tensor, png: tf.Tensor) -> list[tf.Tensor]:
    """Steps through JPEG segments and PNG chunks up to the pixels.

    Returns whether the pixels were reached, the offsets of a JPEG's frame header and of the EXIF
    data (0 if there is none), and whether a PNG names transparent colours.
    """

    def step(going: tf.Tensor, at: tf.Tensor, *found: tf.Tensor) -> list[tf.Tensor]:
        reached, frame_at, exif_at, keyed = found
        head = _bytes(files, lengths, at, 4)
        name = _text(files, lengths, at + 4, 4)
        marker, size = tf.unstack(_numbers(head, 2), 2, axis=1)
        segment = going & jpeg & (marker >= 0xFFC0) & (marker < 0xFFFF)
        chunk = going & png & (at < lengths)
        arrived = segment & (marker == 0xFFDA) | chunk & (name == b"IDAT")
        exif = segment & (marker == 0xFFE1) & (name == b"Exif") | chunk & (name == b"eXIf")
        return [
            (segment | chunk) & ~arrived,
            at + tf.where(jpeg, size + 2, marker * 65536 + size + 12),
            reached | arrived,
            tf.where(segment & (marker <= 0xFFC2), at, frame_at),
            tf.where(exif & (exif_at == 0), tf.where(jpeg, at + 10, at + 8), exif_at),
            keyed | chunk & (name == b"tRNS"),
        ]

    zeros, no = tf.zeros_like(lengths), tf.zeros_like(jpeg)
    return tf.while_loop(
        lambda going, *_: tf.reduce_any(going),
        step,
        [jpeg | png, tf.where(jpeg, zeros + 2, 8), no, zeros, zeros, no],
        maximum_iterations=_MAX_SEGMENTS,
    )[2:]


def _orientations(files: tf.Tensor, lengths: tf.Tensor, exif_at: tf.Tensor) -> tf.Tensor:
    """Looks up tag 0x0112 in the first directory of each EXIF block."""
    little = (_text(files, lengths, exif_at, 2) == b"II")[:, None]
    offset = _bytes(files, lengths, exif_at + 4, 4)
    offset = _numbers(tf.where(little, offset[:, ::-1], offset), 4)[:, 0]
    directory = _bytes(files, lengths, exif_at + offset, 2 + 12 * _EXIF_TAGS)
    pairs = tf.reshape(directory, [-1, 1 + 6 * _EXIF_TAGS, 2])
    words = tf.where(little, pairs[..., 1] * 256 + pairs[..., 0], _numbers(directory, 2))
    tag, kind, _, _, first, second = tf.unstack(tf.reshape(words[:, 1:], [-1, _EXIF_TAGS, 6]), 6, 2)
    listed = (tf.range(_EXIF_TAGS, dtype=tf.int64) < words[:, :1]) & (exif_at[:, None] > 0)
    values = tf.where(kind == 4, first + second, first)  # Some cameras write 32 bits, not 16.
    values = tf.where(listed & (tag == 0x0112) & (values >= 1) & (values <= 8), values, 1)
    return tf.cast(tf.reduce_max(values, axis=1), tf.int32)


def _text(files: tf.Tensor, lengths: tf.Tensor, at: tf.Tensor, count: int) -> tf.Tensor:
    return tf.strings.substr(files, tf.minimum(at, lengths), tf.zeros_like(lengths) + count)


def _bytes(files: tf.Tensor, lengths: tf.Tensor, at: tf.Tensor, count: int) -> tf.Tensor:
    """Returns int64 [N, count]: each file's bytes from its own offset, and zeros past its end."""
    text = _text(files, lengths, at, count)
    return tf.cast(tf.io.decode_raw(text, tf.uint8, fixed_length=count), tf.int64)


def _numbers(digits: tf.Tensor, width: int, base: int = 256) -> tf.Tensor:
    """Reads each row as a run of big-endian numbers of `width` digits."""
    groups = tf.reshape(digits, [-1, digits.shape[1] // width, width])
    return tf.reduce_sum(groups * [base**power for power in reversed(range(width))], axis=2)
