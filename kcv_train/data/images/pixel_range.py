"""Scales images of more than 8 bits to 0-255."""

import numpy as np

#: The stored values that become black and white.
PixelRange = tuple[float, float]


def assumed(values: np.ndarray) -> PixelRange:
    """Returns the range of an image for which none is given."""
    if values.dtype.kind != "f":
        return 0, 65535
    return (0, 1) if np.nanmax(values, initial=0) <= 1 else (0, 255)


def to_eight_bits(values: np.ndarray, pixel_range: PixelRange | None) -> np.ndarray:
    """Values outside the range are clipped, and those that are not numbers become black."""
    if pixel_range is None and values.dtype.kind != "f":
        scaled = values >> 8  # As TensorFlow's decoder does.
    else:
        low, high = pixel_range or assumed(values)
        scaled = np.rint((values.astype(np.float32) - low) * (255 / (high - low)))
    return np.nan_to_num(scaled).clip(0, 255).astype(np.uint8)
