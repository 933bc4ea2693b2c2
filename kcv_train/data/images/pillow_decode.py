"""Decodes a file as an image viewer would, with Pillow, which also decides what is damaged."""

import contextlib
import io

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

#: The largest number of pixels in one image. A 108-megapixel photo fits.
MAX_PIXELS = 160_000_000
#: What shows through transparent pixels, in each channel.
BACKGROUND = 255

# Pillow's other formats include some that start outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "JPEG2000", "PPM")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def open_image(data: bytes, at_least: int | None = None) -> Image.Image:
    """Returns the upright RGB image in an image file, with transparency shown over white.

    Args:
        at_least: If given, a JPEG may come back at 1/2, 1/4 or 1/8 of its size, which is faster,
            so long as both sides keep this many pixels. `info["full_size"]` is always the upright
            (width, height) at full size.

    Raises:
        ValueError: The file is damaged or has over `MAX_PIXELS` pixels. The message says which.
    """
    if not data:
        raise ValueError("empty or unreadable")
    too_large = f"over the limit of {MAX_PIXELS:,} pixels"
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        width, height = image.size
        if width * height > MAX_PIXELS:
            raise ValueError(f"{width} x {height} is {too_large}")
        orientation = _orientation(image)
        if at_least:
            image.draft(None, (at_least, at_least))
        image.load()
        rgb = _to_rgb(image, data)
    except UnidentifiedImageError:
        raise ValueError("not an image in a known format") from None
    except Image.DecompressionBombError:
        raise ValueError(too_large) from None
    except Exception as error:  # Pillow's parsers raise many types on damaged input.
        raise ValueError(str(error) or type(error).__name__) from None
    if orientation in _UPRIGHT:
        rgb = rgb.transpose(_UPRIGHT[orientation])
    rgb.info = {"full_size": (height, width) if 5 <= orientation <= 8 else (width, height)}
    return rgb


def _orientation(image: Image.Image) -> int:
    """Reads the EXIF block alone, as browsers do. Pillow turns a TIFF upright by itself."""
    with contextlib.suppress(Exception):  # Broken metadata does not damage the image.
        exif = Image.Exif()
        exif.load(image.info["exif"])
        return int(exif[ExifTags.Base.Orientation])
    return 1


def _to_rgb(image: Image.Image, data: bytes) -> Image.Image:
    if image.mode[0] in "IF":
        image = _to_eight_bits(image)
    elif image.format == "PNG" and "transparency" in image.info:
        # Pillow scales the pixels to 8 bits but leaves the transparent colour in the file's depth.
        key, depth = image.info["transparency"], data[24]
        if image.mode == "L" and key < 2**depth:
            image.info["transparency"] = key * 255 // (2**depth - 1)
        elif image.mode == "RGB" and depth == 16:
            image.info["transparency"] = tuple(value >> 8 for value in key)
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image.convert("RGBA")
    rgb = Image.new("RGB", image.size, (BACKGROUND,) * 3)
    rgb.paste(image, mask=image)
    return rgb


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scales deep greyscale, which Pillow's own conversion would clip to white."""
    values = np.asarray(image)
    if image.mode == "F":
        grey = np.rint(np.nan_to_num(values) * (255 if np.nanmax(values) <= 1 else 1))
    else:
        grey = values >> 8
    if "transparency" in image.info:
        grey = np.where(values == image.info["transparency"], BACKGROUND, grey)
    return Image.fromarray(grey.clip(0, 255).astype(np.uint8))
