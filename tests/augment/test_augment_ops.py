"""Each op at fixed parameters, against KerasCV or a formula."""

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from kcv_train.augment import host
from kcv_train.augment.draws import Mixes, Op

HEIGHT, WIDTH = 48, 64
_COARSE = np.random.default_rng(0).integers(40, 200, (8, 9, 3), np.uint8)
IMAGE = np.float32(Image.fromarray(_COARSE).resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC))


def ours(*steps, image=IMAGE, flip=False):
    steps = [(*step, 0, 0)[:3] for step in (*steps, *[(Op.NOTHING,)] * 3)][:3]
    ops, amounts = np.int32(steps)[:, 0], np.float32(steps)[:, 1:]
    return np.float32(host.rand_augment(*map(tf.constant, (image, ops, amounts, flip))))


def theirs(keras_cv, image, op, amount=0.0, second=0.0):
    layers, levels = keras_cv.layers, (0, 255)
    each, row = tf.fill([1, 1, 1, 1], float(amount)), tf.fill([1, 1], float(amount))
    shift = ("width_translations", "height_translations")
    layer, drawn = {
        Op.AUTO_CONTRAST: (layers.AutoContrast(levels), None),
        Op.EQUALIZE: (layers.Equalization(levels), None),
        Op.SOLARIZE: (layers.Solarization(levels), {"additions": each, "thresholds": second}),
        Op.COLOR: (layers.RandomColorDegeneration(1.0), each),
        Op.CONTRAST: (layers.RandomContrast(levels, 0.5), each),
        Op.BRIGHTNESS: (layers.RandomBrightness(0.5), each),
        Op.SHEAR_X: (layers.RandomShear(1.0), {"shear_x": row, "shear_y": None}),
        Op.SHEAR_Y: (layers.RandomShear(1.0), {"shear_x": None, "shear_y": row}),
        Op.TRANSLATE_X: (layers.RandomTranslation(1, 1), {shift[0]: row, shift[1]: row * 0}),
        Op.TRANSLATE_Y: (layers.RandomTranslation(1, 1), {shift[1]: row, shift[0]: row * 0}),
    }[op]
    return np.asarray(layer.augment_images(tf.constant(image[None]), transformations=drawn))[0]


@pytest.mark.parametrize(
    "step",
    [
        (Op.AUTO_CONTRAST,),
        (Op.EQUALIZE,),
        (Op.SOLARIZE, 80.25, 170.0),
        (Op.COLOR, 0.6),
        (Op.CONTRAST, 0.7),
        (Op.CONTRAST, 1.9),
        (Op.BRIGHTNESS, -70.0),
        (Op.BRIGHTNESS, 76.5),
    ],
    ids=str,
)
def test_colour_ops_match_keras_cv_to_rounding(keras_cv, step):
    expected = theirs(keras_cv, IMAGE, *step)
    assert np.abs(expected - IMAGE).mean() > 3
    np.testing.assert_allclose(ours(step), expected, atol=0.51)


@pytest.mark.parametrize("op", [Op.SHEAR_X, Op.SHEAR_Y, Op.TRANSLATE_X, Op.TRANSLATE_Y])
@pytest.mark.parametrize("amount", [0.27, -0.83])
def test_geometric_ops_match_keras_cv(keras_cv, op, amount):
    error = np.abs(ours((op, amount)) - theirs(keras_cv, IMAGE, op, amount))
    # TensorFlow mirrors about the first pixel's centre and ours about its edge.
    assert error.mean() < 0.4
    assert np.quantile(error, 0.95) < 1.1


@pytest.mark.parametrize("op", [Op.SHEAR_X, Op.SHEAR_Y])
def test_shears_match_scipy_everywhere(op):
    ndimage = pytest.importorskip("scipy.ndimage")
    matrix = np.eye(3)
    matrix[(1, 0) if op == Op.SHEAR_X else (0, 1)] = -0.9
    expected = ndimage.affine_transform(IMAGE, matrix, order=1, mode="reflect")
    np.testing.assert_allclose(ours((op, -0.9)), expected, atol=1.2)


def test_ops_apply_in_their_order_as_in_keras_cv(keras_cv):
    steps = [(Op.SHEAR_X, 0.3), (Op.TRANSLATE_Y, -0.25), (Op.SHEAR_Y, -0.4)]
    expected = IMAGE
    for step in steps:
        expected = theirs(keras_cv, expected, *step)
    assert np.abs(ours(*steps) - expected).mean() < 1.5
    assert np.abs(ours(*reversed(steps)) - expected).mean() > 10


def test_the_flip_comes_first():
    raised = np.minimum(IMAGE[:, ::-1] + 60, 255)
    solarized = np.where(raised < 180, raised, 255 - raised)
    expected = np.pad(solarized, [(0, 0), (16, 0), (0, 0)], "symmetric")[:, :WIDTH]
    steps = [(Op.BRIGHTNESS, 60), (Op.TRANSLATE_X, 0.25), (Op.SOLARIZE, 0, 180)]
    np.testing.assert_array_equal(ours(*steps, flip=True), expected)


@pytest.mark.parametrize("op", [Op.AUTO_CONTRAST, Op.EQUALIZE, Op.NOTHING])
def test_a_flat_image_is_left_alone(op):
    image = np.zeros_like(IMAGE) + np.float32([0, 77, 255])
    np.testing.assert_array_equal(ours((op,), image=image), image)


def test_mixing_follows_its_formula_and_labels_follow_the_pixels():
    images = np.random.default_rng(1).integers(0, 256, (3, 10, 20, 3), np.uint8)
    boxes = [[2, 15, 7, 20], [0, 0, 10, 20], [4, 4, 4, 9]]
    mixes = Mixes(tf.constant([2, 0, 1]), tf.constant(boxes), tf.constant([1.0, 0.3, 1.0]))
    expected = np.float32(images)
    expected[0, 2:7, 15:] = images[2, 2:7, 15:]
    expected[1] = 0.7 * images[1] + 0.3 * images[0]
    np.testing.assert_allclose(host.mix(tf.constant(images), mixes), expected, atol=0.51)
    labels = host.mix_rows(tf.eye(3), mixes, (10, 20))
    np.testing.assert_allclose(labels, [[0.875, 0, 0.125], [0.3, 0.7, 0], [0, 0, 1]], atol=1e-6)
