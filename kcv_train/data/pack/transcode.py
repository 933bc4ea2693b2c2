"""Turns any image into an upright JPEG or PNG file, losing as little as it can."""

import contextlib
import io

import numpy as np
from PIL import ExifTags, Image

from kcv_train.data.images.pillow_decode import open_image

_JPEG_QUALITY = 95
_JPEG_MAX_SIDE = 65_500


def _is_fit_to_keep(data: bytes, max_side: int | None) -> bool:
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
    return data.startswith(b"\xff\xd8") or lossy_webp or data[4:11] == b"ftypavi"


def _shrink(picture: Image.Image, max_side: int | None) -> Image.Image:
    width, height = picture.info.get("full_size", picture.size)
    if max_side is None or max(width, height) <= max_side:
        return picture
    scale = max_side / max(width, height)
    size = max(1, round(width * scale)), max(1, round(height * scale))
    return picture.resize(size, Image.Resampling.LANCZOS)


def transcode(image: bytes | np.ndarray, max_side: int | None) -> tuple[bytes, tuple[int, int]]:
    """Returns a file with no side above `max_side`, and its width and height.

    An ordinary JPEG or PNG that is small enough keeps its bytes. Otherwise a lossy format becomes a
    JPEG, and a lossless one or raw pixels a PNG.

    Raises:
        ValueError: The image is damaged.
    """
    if isinstance(image, np.ndarray):
        picture, lossy = Image.fromarray(image), False
    elif _is_fit_to_keep(image, max_side):
        return image, open_image(image, at_least=1).info["full_size"]
    else:
        picture, lossy = open_image(image, max_side and 2 * max_side), _is_lossy(image)
    picture, file = _shrink(picture, max_side), io.BytesIO()
    if lossy and max(picture.size) <= _JPEG_MAX_SIDE:
        picture.save(file, "JPEG", quality=_JPEG_QUALITY, subsampling="4:4:4")
    else:
        red, green, blue = picture.split()
        is_grey = red.tobytes() == green.tobytes() == blue.tobytes()
        (red if is_grey else picture).save(file, "PNG", compress_level=3)
    return file.getvalue(), picture.size
