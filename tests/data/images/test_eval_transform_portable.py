import math

import numpy as np
import pytest
from PIL import Image

from kcv_train.data.images import eval_transform_portable
from kcv_train.data.images.eval_transform import EvalTransform

SIZE = (20, 28)


def exported(mode, crop, interpolation):
    metadata = {"image_size": SIZE, "resize_mode": mode, "eval_crop": crop}
    model = eval_transform_portable.build({**metadata, "eval_interpolation": interpolation})
    return lambda pixels: model(pixels[None]).numpy()[0]


def noise(height, width):
    return np.random.default_rng([height, width]).integers(0, 256, (height, width, 3), np.uint8)


@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear"])
def test_a_crop_is_pillows_resize_and_centre_crop(interpolation):
    pixels = noise(110, 200) // 2 + 64  # Pillow clips between its two passes.
    height = math.floor(20 / 0.875)
    width = height * 200 // 110
    resized = Image.fromarray(pixels).resize(
        (width, height), Image.Resampling[interpolation.upper()]
    )
    left = (width - 28) // 2
    expected = np.asarray(resized)[1:21, left : left + 28]
    assert np.abs(exported("crop", 0.875, interpolation)(pixels) - expected).max() <= 1


@pytest.mark.parametrize(
    "settings",
    [
        ("crop", 1.0, "bicubic"),
        ("crop", 0.875, "bilinear"),
        ("squash", 0.9, "bicubic"),
        ("letterbox", 1.0, "bicubic"),
        ("letterbox", 0.8, "bilinear"),
    ],
)
def test_every_shape_is_framed_as_in_evaluation(settings):
    ours, pipeline = exported(*settings), EvalTransform(SIZE, *settings)
    shapes = [SIZE, (1, 1), (2, 300), (300, 3), (9, 11), (375, 500), (40, 56), (700, 90)]
    for shape in [*shapes, *((20, width) for width in (25, 29, 31, 33, 35))]:
        pixels = noise(*shape)
        differences = np.abs(ours(pixels) - pipeline.apply(pixels).numpy())
        assert differences.max() <= 1 and differences.mean() < 0.05, shape
