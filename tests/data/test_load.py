"""`kcv_train.data.load`."""

import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from support.fake_stores import encode, flat, numbers

import kcv_train
from kcv_train.data import loading
from kcv_train.errors import UsageError

KEPT = {"randaugment_rounds": 0, "cutmix_alpha": 0}


@pytest.fixture
def folder(tmp_path):
    """In each split, pictures 0 to 23 in two classes, and a damaged file that comes last."""
    for split in ("train", "validation"):
        for number in range(24):
            path = tmp_path / split / "ab"[number // 12] / f"{number:02}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(encode(flat(number)))
        (tmp_path / split / "b" / "zz.png").write_bytes(encode(flat(24))[:50])
    return tmp_path


def met(batches):
    return [numbers(images) for images, _ in batches]


def test_each_training_pass_is_whole_and_new_and_the_seed_repeats_them(folder):
    batches = kcv_train.data.load(folder, image_size=8, batch_size=10, **KEPT)
    first, second = met(batches), met(batches)
    assert len(batches) == 3 and [len(batch) for batch in first] == [10, 10, 4]
    assert sorted(np.concatenate(first)) == sorted(np.concatenate(second)) == list(range(24))
    assert first != second
    assert met(kcv_train.data.load(folder, image_size=8, batch_size=10, **KEPT)) == first


def test_validation_is_in_order_and_unchanged(folder):
    batches = kcv_train.data.load(folder, "validation", (6, 8), 8)
    images, labels = (np.concatenate(part) for part in zip(*batches, strict=True))
    assert len(batches) == 3 and batches.class_names == ["a", "b"]
    assert images.dtype == np.float32
    np.testing.assert_array_equal(images, [flat(number)[:6, :8] for number in range(24)])
    np.testing.assert_array_equal(labels, np.eye(2).repeat(12, axis=0))


def test_a_large_split_finds_damage_on_the_way_and_keeps_its_length(folder, monkeypatch):
    monkeypatch.setattr(loading, "_FEW_IMAGES", 0)
    batches = kcv_train.data.load(folder, "validation", 8, 10)
    assert np.concatenate(met(batches)).tolist() == list(range(24))
    last_is_all_damaged = kcv_train.data.load(folder, "validation", 8, 8)
    assert len(met(last_is_all_damaged)) == len(last_is_all_damaged) == 4


@pytest.mark.filterwarnings("error:.*ran out of data")
def test_the_users_own_fit_gets_new_augmentation_each_epoch(folder):
    batches = kcv_train.data.load(folder, image_size=(12, 16), batch_size=10, shuffle=False)
    assert not np.array_equal(next(iter(batches))[0], next(iter(batches))[0])
    model = keras.Sequential([keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(2)])
    model.compile("sgd", keras.losses.CategoricalCrossentropy(from_logits=True), jit_compile=False)
    model.fit(batches, epochs=2, shuffle=False, verbose=0)
    assert model.optimizer.iterations == 6


def test_a_real_validation_shard(shared_data):
    batches = list(kcv_train.data.load(shared_data / "tfrecord", "validation", 32))
    assert [len(images) for images, _ in batches] == [64, 64, 37]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"epochs": 3}, "no setting `epochs`"),
        ({"resize_mod": "squash"}, "Did you mean resize_mode"),
        ({"augment": False, "mixup_alpha": 0.2}, "no effect"),
        ({"split": "validation", "balanced_sampling": True}, "no effect"),
        ({"crop_style": "none", "crop_area": (0.5, 1)}, "no effect: `crop_style`"),
        ({"augment_policy": "trivial", "randaugment_magnitude": 0.5}, "no effect: TrivialAugment"),
        ({"eval_crop": 0.9}, "no effect: a random crop"),
        ({"rot90": True, "image_size": (8, 12)}, "`rot90` needs a square"),
        ({"augment": "yes"}, "must be a function"),
        ({"batch_size": 0}, "batch_size"),
        ({"max_damaged_fraction": 0.01}, "zz.png"),
    ],
)
def test_mistakes_are_refused(folder, arguments, message):
    with pytest.raises(UsageError, match=message):
        kcv_train.data.load(folder, **arguments)


def test_importing_the_package_loads_no_tensorflow():
    code = "import sys, kcv_train.data; sys.exit('tensorflow' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_too_much_damage_found_on_the_way_stops_the_pass(folder, monkeypatch):
    monkeypatch.setattr(loading, "_FEW_IMAGES", 0)
    batches = kcv_train.data.load(folder, "validation", 8, 10, max_damaged_fraction=0.01)
    with pytest.raises(tf.errors.InvalidArgumentError, match="--max_damaged_fraction"):
        met(batches)


def test_any_name_of_the_training_split_is_augmented_and_shuffled():
    data = (np.random.default_rng(0).integers(0, 256, (20, 8, 8, 3), np.uint8), [0, 1] * 10)
    first, second = (
        next(iter(kcv_train.data.load(data, split, 8, randaugment_rounds=0)))[0]
        for split in ("train", "Training")
    )
    np.testing.assert_array_equal(first, second)
