"""Turns any image into an upright JPEG or PNG file, losing as little as it can."""

import contextlib
import io

import numpy as np
from PIL import ExifTags, Image

from kcv_train.data.images.pillow_decode import open_image
from kcv_train.data.images.pixel_range import PixelRange

_JPEG_QUALITY = 95
_JPEG_MAX_SIDE = 65_500


def _can_keep_bytes(data: bytes, max_side: int | None) -> bool:
    """Tells from the header whether a file is small enough and looks the same in any decoder."""
    with contextlib.suppress(Exception):  # Whatever is wrong, decoding it will say.
        header = Image.open(io.BytesIO(data), formats=("JPEG", "PNG"))
        exif = Image.Exif()
        exif.load(header.info.get("exif", b""))
        return (
            header.mode in ("RGB", "L")
            and exif.get(ExifTags.Base.Orientation, 1) not in range(2, 9)
            and not header.has_transparency_data
            and (header.format != "PNG" or data[24] == 8)  # Bits per channel.
            and (max_side is None or max(header.size) <= max_side)
        )
    return False


def _is_lossy(data: bytes) -> bool:
    lossy_webp = data[8:12] == b"WEBP" and b"VP8L" not in data
    return data.startswith(b"\xff\xd8") or lossy_webp or data[4:8] == b"ftyp"  # AVIF or HEIC.


def _shrink(image: Image.Image, max_side: int | None) -> Image.Image:
    width, height = image.info.get("full_size", image.size)
    if max_side is None or max(width, height) <= max_side:
        return image
    scale = max_side / max(width, height)
    size = max(1, round(width * scale)), max(1, round(height * scale))
    return image.resize(size, Image.Resampling.LANCZOS)


def transcode(
    stored: bytes | np.ndarray, max_side: int | None, pixel_range: PixelRange | None = None
) -> tuple[bytes, tuple[int, int]]:
    """Returns a file with no side above `max_side`, and its width and height.

    An ordinary JPEG or PNG that is small enough keeps its bytes. Otherwise a lossy format becomes a
    JPEG, and a lossless one or raw pixels a PNG.

    Raises:
        ValueError: The image is damaged.
    """
    if isinstance(stored, np.ndarray):
        image, lossy = Image.fromarray(stored), False
    elif _can_keep_bytes(stored, max_side):
        return stored, open_image(stored, at_least=1).info["full_size"]
    else:
        image, lossy = open_image(stored, max_side and 2 * max_side, pixel_range), _is_lossy(stored)
    image, file = _shrink(image, max_side), io.BytesIO()
    if lossy and max(image.size) <= _JPEG_MAX_SIDE:
        image.save(file, "JPEG", quality=_JPEG_QUALITY, subsampling="4:4:4")
    else:
        red, green, blue = image.split()
        is_grey = red.tobytes() == green.tobytes() == blue.tobytes()
        (red if is_grey else image).save(file, "PNG", compress_level=3)
    return file.getvalue(), image.size
