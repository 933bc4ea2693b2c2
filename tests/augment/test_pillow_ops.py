"""The ops of timm and torchvision at fixed amounts, against the Pillow calls that they make."""

import colorsys

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageEnhance, ImageOps

from kcv_train.augment import host, pillow_ops
from kcv_train.augment.policies import Edit, Edits

FILL = (124, 116, 104)
_RNG = np.random.default_rng(0)
_COARSE = Image.fromarray(_RNG.integers(40, 200, (8, 9, 3), np.uint8))
IMAGE = np.uint8(_COARSE.resize((64, 48))) + _RNG.integers(0, 20, (48, 64, 3), np.uint8)
IMAGE[:6, :20] = 240  # The brightest level is not the rarest, which matters to equalising.


def affine(matrix):
    return lambda image, amount: image.transform(
        image.size, Image.AFFINE, matrix(amount), Image.BILINEAR, fillcolor=FILL
    )


PILLOW = {
    Edit.AUTO_CONTRAST: lambda image, _: ImageOps.autocontrast(image),
    Edit.EQUALIZE: lambda image, _: ImageOps.equalize(image),
    Edit.INVERT: lambda image, _: ImageOps.invert(image),
    Edit.POSTERIZE: ImageOps.posterize,
    Edit.SOLARIZE: ImageOps.solarize,
    Edit.SOLARIZE_ADD: lambda image, add: image.point(lambda level: level + add * (level < 128)),
    Edit.COLOR: lambda image, factor: ImageEnhance.Color(image).enhance(factor),
    Edit.CONTRAST: lambda image, factor: ImageEnhance.Contrast(image).enhance(factor),
    Edit.BRIGHTNESS: lambda image, factor: ImageEnhance.Brightness(image).enhance(factor),
    Edit.SHARPNESS: lambda image, factor: ImageEnhance.Sharpness(image).enhance(factor),
    Edit.ROTATE: lambda image, degrees: image.rotate(degrees, Image.BILINEAR, fillcolor=FILL),
    Edit.SHEAR_X: affine(lambda amount: (1, amount, 0, 0, 1, 0)),
    Edit.SHEAR_Y: affine(lambda amount: (1, 0, 0, amount, 1, 0)),
    Edit.TRANSLATE_X: affine(lambda amount: (1, 0, amount, 0, 1, 0)),
    Edit.TRANSLATE_Y: affine(lambda amount: (1, 0, 0, 0, 1, amount)),
}


def ours(*steps, image=IMAGE, lighting=(0, 0, 0)):
    ops, amounts = zip(*[*steps, *[(Edit.NOTHING, 0)] * 3][:3], strict=True)
    listed = Edits(tf.constant(np.int32(ops)), tf.constant(amounts, tf.float32))
    lighting = tf.constant(lighting, tf.float32)
    return np.int32(pillow_ops.apply(tf.constant(image), listed, lighting, tuple(Edit), FILL))


def theirs(*steps, image=IMAGE):
    image = Image.fromarray(image)
    for op, amount in steps:
        image = PILLOW[op](image, amount)
    return np.int32(image)


@pytest.mark.parametrize(
    "step",
    [
        (Edit.AUTO_CONTRAST, 0),
        (Edit.EQUALIZE, 0),
        (Edit.INVERT, 0),
        (Edit.POSTERIZE, 1),
        (Edit.POSTERIZE, 6),
        (Edit.SOLARIZE, 130),
        (Edit.SOLARIZE, 93.5),
        (Edit.SOLARIZE_ADD, 110),
        *[(op, factor) for op in map(Edit, range(7, 11)) for factor in (0.137, 1.871)],
    ],
    ids=str,
)
def test_colour_ops_match_pillow(step):
    error = np.abs(ours(step) - theirs(step))
    assert np.abs(theirs(step) - IMAGE).mean() > 1
    assert error.max() <= 1 and error.mean() < 0.05


@pytest.mark.parametrize(
    "step",
    [
        (Edit.ROTATE, 21.3),
        (Edit.ROTATE, -130),
        (Edit.SHEAR_X, 0.27),
        (Edit.SHEAR_Y, -0.97),
        (Edit.TRANSLATE_X, -20.3),
        (Edit.TRANSLATE_Y, 9),
    ],
    ids=str,
)
def test_geometric_ops_match_pillow_and_its_fill(step):
    # Pillow rounds its samples down, and ours are placed to 1/128 of a pixel.
    np.testing.assert_allclose(ours(step), theirs(step), atol=2)


def test_edits_run_in_their_order():
    steps = [(Edit.TRANSLATE_X, 20), (Edit.INVERT, 0), (Edit.POSTERIZE, 3)]
    np.testing.assert_array_equal(ours(*steps), theirs(*steps))
    np.testing.assert_array_equal(ours(*steps[::-1]), theirs(*steps[::-1]))


@pytest.mark.parametrize("op", [Edit.AUTO_CONTRAST, Edit.EQUALIZE, Edit.SHARPNESS, Edit.NOTHING])
def test_edits_leave_a_flat_image_alone(op):
    image = np.zeros_like(IMAGE) + np.uint8([0, 77, 255])
    np.testing.assert_array_equal(ours((op, 1.9), image=image), image)


@pytest.mark.parametrize("turn", [0.07, -0.45])
def test_hue_turns_as_colorsys_does(turn):
    hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in np.float64(IMAGE).reshape(-1, 3)]
    expected = [colorsys.hsv_to_rgb((hue + turn) % 1, *rest) for hue, *rest in hsv]
    np.testing.assert_allclose(ours((Edit.HUE, turn)).reshape(-1, 3), expected, atol=0.51)


def test_lighting_is_added_last_and_clipped():
    expected = (255 - IMAGE + np.float32([90.2, -60.3, 0])).clip(0, 255)
    np.testing.assert_allclose(ours((Edit.INVERT, 0), lighting=(90.2, -60.3, 0)), expected, 0, 0.5)


def test_erasing_fills_each_images_own_box():
    expected = np.stack([IMAGE] * 2)
    expected[1, 5:48, 7:20] = FILL
    erased = host.erase(np.stack([IMAGE] * 2), tf.constant([[0, 0, 0, 0], [5, 7, 48, 20]]))
    np.testing.assert_array_equal(erased, expected)
