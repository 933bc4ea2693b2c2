"""The device's augmentation gives what the host's gives, from the same draws."""

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from kcv_train import Config
from kcv_train.augment import device, draws, host, sequence
from kcv_train.augment.draws import Deferred
from kcv_train.augment.stateless import Stateless
from kcv_train.config import ignored
from kcv_train.data.pipeline.batches import Pipeline
from kcv_train.data.splits.opening import open_split
from kcv_train.training.engine.step import augmented

SIZE = (24, 40)
RNG = np.random.default_rng(0)


def pictures(count):
    """Smooth, and each with its own range of levels."""
    coarse = RNG.integers(RNG.integers(0, 99, (count, 1, 1, 1)), 230, (count, 4, 5, 3), np.uint8)
    return np.stack([Image.fromarray(one).resize(SIZE[::-1]) for one in coarse])


def test_rand_augment_equals_the_host_s_for_every_op_and_order():
    images = pictures(400)
    images[:20] = 77  # Auto-contrast and equalising have no range to work with.
    chosen, amounts = draws.rand_augment(Stateless(tf.constant([1, 2])), 400, 3, 0.6)
    flips = tf.constant(RNG.random(400) < 0.5)
    expected = [
        host.rand_augment(tf.constant(images[n]), chosen[n], amounts[n], flips[n])
        for n in range(400)
    ]
    made = device.each(images, {"flip": flips, "ops": (chosen, amounts)})
    assert np.bincount(np.ravel(chosen)).min() > 80
    # Float rounding may differ where a level lies halfway between two.
    assert (made.numpy() == expected).mean() > 0.999


def test_a_crop_is_resized_as_the_host_resizes_it():
    images = np.float32(pictures(6))
    crops = draws.crops(Stateless(tf.constant([1, 2])), 6, (0.1, 1), (0.5, 2))
    starts, kept = draws.in_pixels(tf, crops, tf.constant(SIZE))
    made = device.crop_and_resize(images, starts, kept, (20, 28))
    for image, (y, x), (h, w), one in zip(images, starts.numpy(), kept.numpy(), made, strict=True):
        expected = tf.image.resize(image[y : y + h, x : x + w], (20, 28))
        np.testing.assert_allclose(one, expected, atol=1e-2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    for number, picture in enumerate(pictures(24)):
        (root / str(number % 3)).mkdir(exist_ok=True)
        Image.fromarray(picture).save(root / str(number % 3) / f"{number}.png")
    (root / "0" / "0.png").write_bytes(b"damaged")  # Its row repeats another, draws and all.
    return str(root)


@pytest.mark.parametrize(
    ("settings", "left"),
    [
        (dict(mixup_alpha=0.8, random_erasing=0.5, vertical_flip=True), "erased flip mixes ops"),
        (dict(randaugment_rounds=0, pca_lighting=0.5, random_erasing=0.5), "erased mixes"),
    ],
)
def test_a_deferred_batch_becomes_the_host_s_batch(folder, settings, left):
    config = Config(data=folder, validation_data=folder, image_size=SIZE, **settings)
    pipeline = Pipeline(open_split(config, "train"), config, 24)
    batches = zip(pipeline.training().take(4), pipeline.training(deferred=True), strict=False)
    for (images, *expected), deferred in batches:
        assert isinstance(deferred[0], Deferred) and sorted(deferred[0].drawn) == left.split()
        assert np.abs(np.float32(deferred[0].images) - images.numpy()).mean() > 5
        made, *others = augmented(deferred)
        assert made.dtype == tf.float32
        assert (np.abs(made - np.float32(images)) <= 0.501).mean() > 0.999
        np.testing.assert_equal([x.numpy() for x in others], [x.numpy() for x in expected])


def test_partners_are_numbered_over_all_hosts(folder):
    config = Config(data=folder, validation_data=folder, image_size=SIZE, max_damaged_fraction=1)
    second = Pipeline(open_split(config, "train"), config, 8, host=1, hosts=2)
    inputs, _, _ = next(iter(second.training(deferred=True)))
    assert sorted(inputs.drawn["mixes"].partners.numpy()) == [4, 5, 6, 7]


@pytest.mark.parametrize(
    "given",
    [
        {"augment": lambda image: image},
        {"augment_policy": "timm"},
        {"augment_policy": "trivial"},
        {"augment_policy": "timm", "randaugment_rounds": 0},
        {"color_jitter": 0.1},
        {"hue_jitter": 0.1},
        {"pca_lighting": 0.1},
        {"rot90": True, "random_erasing": 0.5},
    ],
    ids=" ".join,
)
def test_the_user_is_told_exactly_when_the_flip_stays_on_the_host(given, capsys):
    config = Config(augment_on="device", **{k: v for k, v in given.items() if k != "augment"})
    drawn = sequence.Steps(config, given.get("augment")).draw([tf.constant([0, 1])] * 7, 2)
    ignored.warn(config, given)
    assert ("needs the host" in capsys.readouterr().err) != (
        "flip" in sequence.split_by_stage(drawn, True)[2]
    )
