"""`cache="device"`: its batches, its runs against the input pipeline's, and what it refuses."""

import dataclasses
import json
import os
import pathlib
import subprocess
import sys
import time
import types
import weakref
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from support import CHECKOUT, images
from support.callbacks import Stop

import kcv_train
from kcv_train import Config, UsageError
from kcv_train.config import NO_AUGMENTATION
from kcv_train.data.images.eval_transform import EvalTransform
from kcv_train.data.pipeline import array_batches
from kcv_train.data.pipeline.batches import Pipeline
from kcv_train.data.pipeline.damage import Damage
from kcv_train.data.pipeline.uniform_images import Layout
from kcv_train.data.splits import opening
from kcv_train.runs.train_state import TrainState
from kcv_train.runtime import device_memory, devices
from kcv_train.runtime.hosts import Hosts
from kcv_train.training import device_cache, device_feed, fitting
from kcv_train.training.callbacks.timer import StepTimer
from kcv_train.training.engine.resident import DeviceBatches
from kcv_train.training.engine.trainer import BaseTrainer, LastStep

_RNG = np.random.default_rng(0)
LABELS = np.int32([0] * 18 + [1] * 6)
PIXELS = _RNG.integers(0, 256, (24, 16, 16, 3), np.uint8)
ARRAYS = dict(data=(PIXELS, LABELS), validation_data=(PIXELS[::5] // 2, LABELS[::5]))
PLAIN = {**NO_AUGMENTATION, "auto_settings": False}


class Reached(Exception):
    pass


@pytest.fixture
def batches(train, monkeypatch):
    """Returns the images, labels and weights of each step of a run, without training it."""

    def run(steps, **settings):
        def fit(self, data, *_, **__):
            specs = [data.take(1) for _ in range(steps)]
            made = [self.trainer.resident_batch(data.cached, make, spec) for make, (spec,) in specs]
            raise Reached(list(map(self.trainer.to_host, made)))

        monkeypatch.setattr(fitting.Fitting, "fit", fit)
        with pytest.raises(Reached) as reached:
            train(**{**PLAIN, "cache": "device", **settings})
        return reached.value.args[0]

    return run


def test_without_augmentation_a_run_is_the_input_pipelines(train, tmp_path):
    """Files are resized, one of them is damaged, and the last validation batch is short."""
    images.folders(tmp_path / "data" / "train", count=6)
    images.folders(tmp_path / "data" / "val", count=4, seed=50)
    (tmp_path / "data" / "val" / "red" / "001.png").write_bytes(b"no image")
    same = dict(
        **PLAIN, data="data", max_damaged_fraction=0.1, batch_norm_batches=1, eval_crop=0.8,
        class_weights=True, novelty=True,
    )  # fmt: skip
    ours, theirs = train(**same, cache="device", report=True, run_dir="ours"), train(**same)
    for name in ("loss", "accuracy", "val_loss", "val_accuracy"):
        assert ours.history[name] == pytest.approx(theirs.history[name], rel=1e-5)
    assert ours.results["damaged"] == theirs.results["damaged"] != []
    assert (tmp_path / "ours" / "augmented.png").exists()


@pytest.mark.also_on_jax
@pytest.mark.slow
def test_a_run_resumed_in_loops_of_steps_equals_one_of_single_steps(train, monkeypatch):
    same = dict(
        cache="device", translate=2, alternate_flips=True, cutmix_alpha=0, crop_style="none"
    )
    whole = train(**same, run_dir="whole", callbacks=[Stop()])
    with pytest.raises(KeyboardInterrupt):
        train(**same, run_dir="parts", callbacks=[Stop("step", 1)])
    calls, begin = [], BaseTrainer.begin_steps
    monkeypatch.setattr(device_feed, "compiles_loop", lambda _: True)
    monkeypatch.setattr(BaseTrainer, "begin_steps", lambda x: calls.append(begin(x)) or calls[-1])
    parts = train(**same, run_dir="parts", checkpoint_every_steps=4)
    assert list(filter(None, calls)) == [4, 1, 4, 2]
    for name in ("loss", "accuracy", "val_loss"):
        assert parts.history[name] == pytest.approx(whole.history[name], rel=1e-5)


def test_an_epochs_time_includes_the_calls_that_the_device_had_yet_to_finish():
    class Pending:
        def __array__(self, *_, **__):
            time.sleep(0.05)
            return np.zeros(())

    state, last = TrainState(), LastStep({"loss": Pending()})
    trainer = types.SimpleNamespace(last=last, steps_per_call=4, take_waited=float)
    timer = StepTimer(types.SimpleNamespace(state=state, plan=None), trainer)
    timer.on_epoch_begin(0)
    for trainer.steps_left, last.steps in ((9, 4), (5, 4), (1, 1)):
        timer.on_train_batch_end(0)
    assert state.step == 9 and state.epoch_seconds >= 0.1
    assert len(set(timer.step_seconds[4:])) == 1 and sum(timer.step_seconds[4:]) >= 0.049


def mirrored(batch):
    """Returns whether each of PIXELS that is in the batch is mirrored, by its number."""
    found = {}
    for flip in (False, True):
        same = (batch[:, None] == (PIXELS[:, :, ::-1] if flip else PIXELS)).all((2, 3, 4))
        found |= dict.fromkeys(np.nonzero(same)[1].tolist(), flip)
    return found


def test_alternate_flips_mirror_each_image_every_other_epoch_on_device_and_host(batches):
    flips = dict(horizontal_flip=True, alternate_flips=True)
    ours = [batch[0] for batch in batches(9, **ARRAYS, **flips, epochs=3)]
    first, second, third = (mirrored(np.concatenate(ours[n : n + 3])) for n in (0, 3, 6))
    assert len(first) == 24 and 5 < sum(first.values()) < 19
    assert second == {number: not flip for number, flip in first.items()} and third == first
    config = Config(**ARRAYS, image_size=16, **{**PLAIN, **flips})
    host = Pipeline(opening.open_split(config, "train"), config, 8).training(2)
    np.testing.assert_array_equal([batch[0] for batch in host.take(7)], ours[2:])
    loaded = kcv_train.data.load(
        ARRAYS["data"], "train", 16, 10, validation_data=ARRAYS["validation_data"],
        **{**NO_AUGMENTATION, **flips},
    )  # fmt: skip
    for expected in (first, second):
        assert mirrored(np.concatenate([batch[0] for batch in loaded])) == expected


def test_translate_takes_effect_on_the_host():
    config = Config(data=(PIXELS[:1].repeat(300, 0), np.arange(300) % 2), image_size=16, **PLAIN)
    split = opening.find_splits(config)["train"]
    shifted = next(Pipeline(split, config.replace(translate=1), 300).training().as_numpy_iterator())
    padded = np.pad(PIXELS[0], [(1, 1), (1, 1), (0, 0)], "reflect")
    expected = {padded[y : y + 16, x : x + 16].tobytes() for y in range(3) for x in range(3)}
    assert {image.tobytes() for image in shifted[0]} == expected


def test_balanced_sampling_progressive_sizes_and_mixed_labels(batches):
    flat = np.broadcast_to(np.uint8(200 * LABELS)[:, None, None, None], PIXELS.shape)
    settings = dict(balanced_sampling=True, progressive_sizes=(12,), cutmix_alpha=1.0)
    found = batches(6, **{**ARRAYS, "data": (flat, LABELS)}, **settings)
    assert [batch[0].shape[1] for batch in found] == [12] * 3 + [16] * 3
    shown = np.concatenate([batch[0].mean((1, 2, 3)) / 200 for batch in found])
    labels = np.concatenate([batch[1][:, 1] for batch in found])
    np.testing.assert_allclose(labels, shown, atol=1e-4)
    assert labels.mean() == pytest.approx(0.5, abs=0.1) and ((labels > 0) & (labels < 1)).any()


def test_multi_label_rows_stay_with_their_images(batches):
    rows = np.int32([[n & 1, n >> 1 & 1, 1] for n in range(24)])
    ((pixels, labels, _),) = batches(1, data=(PIXELS, rows), validation_data=(PIXELS[:4], rows[:4]))
    np.testing.assert_array_equal(labels, rows[list(mirrored(pixels))])


def test_a_damaged_training_image_gives_way_to_a_readable_one(batches, tmp_path):
    images.folders(tmp_path / "data" / "train", count=8)
    images.folders(tmp_path / "data" / "val", count=1, seed=50)
    (tmp_path / "data" / "train" / "red" / "001.png").write_bytes(b"no image")
    found = batches(3, data="data", crop_style="torchvision")
    assert all(image.any() for batch in found for image in batch[0])
    assert all((batch[2] == 1).all() for batch in found)


def test_images_of_many_sizes_are_shrunk_and_then_stretched_to_one(tmp_path):
    sizes = [(40, 80)] * 8 + [(80, 40)] * 2 + [(10, 10), (20, 2000)]
    for number, size in enumerate(sizes):
        path = tmp_path / "train" / "ab"[number // 6] / f"{number:02}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", size[::-1], (number, 0, 0)).save(path)
    config = Config(data=str(tmp_path), image_size=10, crop_area=(0.25, 1), crop_aspect=(1, 1))
    split = opening.find_splits(config)["train"]
    layout = Layout.for_training(split, config)
    (chunk,) = layout.chunks(split, config, Damage(split, 0))
    assert chunk.images.shape == (12, 40, 40, 3)
    assert chunk.sizes.tolist() == [[20, 40]] * 8 + [[40, 20]] * 2 + [[10, 10], [20, 2000]]
    assert (chunk.images[..., 0] == np.arange(12)[:, None, None]).all()


@pytest.mark.parametrize(
    ("pixels", "mode"),
    [
        (PIXELS[:5, :11], "crop"),
        (_RNG.random((5, 30, 20, 4)), "letterbox"),
        (PIXELS[:5, ..., 0], ""),
    ],
)
def test_array_batches_are_the_pipelines(pixels, mode):
    shrinking = dict(image_size=12, resize_mode=mode, eval_crop=0.9) if mode else {"image_size": 16}
    config = Config(data=(pixels, [0, 1, 1, 0, 1]), **shrinking)
    split = opening.open_split(config, "train")
    ours = array_batches.evaluation_batches(split, EvalTransform.of(config), 3)
    theirs = Pipeline(split, config, 3).evaluation().as_numpy_iterator()
    for (*given, weights), (*expected, real) in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(weights, real)
        np.testing.assert_allclose(np.int32(given[0][real > 0]), expected[0][real > 0], atol=1)
        np.testing.assert_array_equal(given[1][real > 0], expected[1][real > 0])


def test_what_cannot_be_on_the_device_is_refused(train, monkeypatch):
    stream = tf.data.Dataset.from_tensor_slices((PIXELS, LABELS))
    streamed = dict(data=stream, validation_data=stream, class_names=("a", "b"), num_examples=24)
    for settings, words in (
        ({"augment": lambda image: image}, "Your `augment`"),
        ({"teacher": "some_run"}, "`teacher` needs the input pipeline"),
        (streamed, "does not apply to a stream"),
        ({**streamed, "cache": "none", "alternate_flips": True}, "`alternate_flips`"),
        ({"translate": 16}, "less than the 16"),
    ):
        with pytest.raises(UsageError, match=words):
            train(**{"cache": "device", **settings})
    with pytest.raises(UsageError, match="only for training a classifier"):
        kcv_train.data.load(ARRAYS["data"], cache="device")
    monkeypatch.setattr(device_memory, "free", lambda _: 20_000)
    with pytest.raises(UsageError, match=r"24 train images at 16x16 need 19 kB .* 20 kB free"):
        train(**ARRAYS, cache="device")


def test_data_that_the_host_cannot_pass_on_is_refused(train, monkeypatch):
    monkeypatch.setattr(device_memory, "free", lambda _: 10**9)
    monkeypatch.setattr(device_memory, "free_on_host", lambda: 15_000)
    with pytest.raises(UsageError, match=r"need 19 kB of main memory .* 15 kB is free"):
        train(**ARRAYS, cache="device")


def test_each_fold_frees_its_images_and_so_does_an_interrupted_run(train, monkeypatch):
    cached, alive, load = [], [], device_cache.load

    def watched(*arguments, **named):
        alive.append(sum(images() is not None for images in cached))
        data = load(*arguments, **named)
        cached.append(weakref.ref(data.cached["images"]))
        return data

    monkeypatch.setattr(device_cache, "load", watched)
    same = dict(**PLAIN, data=ARRAYS["data"], cache="device", folds=2, epochs=1)
    with (
        mock.patch.object(fitting.Fitting, "fit", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt) as still_referenced,  # As a notebook's last error is.
    ):
        train(**same)
    assert still_referenced.tb and [images() for images in cached] == [None, None]
    train(**same)
    assert alive[2:] == [0, 1, 0, 1, 0]


def test_without_xla_no_op_of_a_batch_would_move_the_images_off_a_gpu(batches, monkeypatch):
    """TensorFlow runs an op on the host if it has no GPU kernel for that type."""
    from tensorflow.python.framework import kernels

    from kcv_train.training.engine.tensorflow_trainer import TensorFlowTrainer

    def has_gpu_kernel(op):
        def allows(limit):
            value = op.get_attr(limit.name)
            is_type = isinstance(value, tf.DType)
            return not is_type or value.as_datatype_enum in limit.allowed_values.list.type

        return any(
            kernel.device_type in ("GPU", "DEFAULT") and all(map(allows, kernel.constraint))
            for kernel in kernels.get_registered_kernels_for_op(op.type).kernel
        )

    def watched(*arguments):
        batch = made(*arguments)
        traced.extend(tf.compat.v1.get_default_graph().get_operations())
        return batch

    if not tf.test.is_built_with_cuda():
        pytest.skip("This build of TensorFlow lists no GPU kernels.")
    traced, made = [], TensorFlowTrainer._make_batch
    monkeypatch.setattr(TensorFlowTrainer, "_make_batch", watched)
    batches(1, **ARRAYS, translate=1, horizontal_flip=True, alternate_flips=True, cutmix_alpha=1.0)
    assert len(traced) > 100 and [op.type for op in traced if not has_gpu_kernel(op)] == []


def test_an_accelerator_takes_data_that_needs_a_quarter_of_its_memory(monkeypatch):
    config = Config(**ARRAYS, image_size=16)
    splits, cpu = opening.open_splits(config), devices.find(config, 1)
    gpu = dataclasses.replace(cpu, facts=dataclasses.replace(cpu.facts, kind="gpu"))
    monkeypatch.setattr(tf.config.experimental, "get_memory_info", lambda _: {"current": 1000})
    assert device_memory._on_tensorflow("CPU") == 2**28 - 1000  # The limit that it gives a CPU.
    for found, free, fits in ((gpu, 95_000, True), (gpu, 85_000, False), (cpu, 10**9, False)):
        monkeypatch.setattr(device_memory, "free", lambda _, free=free: free)
        assert device_cache.fits_easily(config, splits, Hosts(), found) == fits


def test_a_new_run_chooses_it_and_a_resumed_one_keeps_its_own(train, monkeypatch, caplog):
    def cache_of(run_dir, fits, **settings):
        def fit(self, *_, **arguments):
            raise Reached(
                self.job.config.cache, isinstance(arguments["validation_data"], DeviceBatches)
            )

        monkeypatch.setattr(device_cache, "fits_easily", lambda *_, **__: fits)
        monkeypatch.setattr(fitting.Fitting, "fit", fit)
        with pytest.raises(Reached) as reached:
            train(**ARRAYS, run_dir=run_dir, **settings)
        cache, validates_there = reached.value.args
        assert validates_there == (cache == "device")
        return cache

    assert [cache_of("a", True), cache_of("a", False)] == ["device", "device"]
    assert 'cache="device"' in caplog.text
    assert [cache_of("b", False), cache_of("b", True)] == ["none", "none"]
    assert cache_of("c", True, cache="none") == "none"
    assert cache_of("d", True, shuffle_buffer_mb=8) == "none"


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
def test_several_devices_each_hold_a_part_and_give_the_run_of_one(backend, tmp_path):
    paths = os.pathsep.join([str(CHECKOUT / "benchmarks"), str(CHECKOUT / "tests")])
    done = subprocess.run(
        [sys.executable, pathlib.Path(__file__).with_name("split_runs.py")],
        env={**os.environ, "KERAS_BACKEND": backend, "PYTHONPATH": paths},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    one, two = json.loads(done.stdout.splitlines()[-1])
    assert (one["rows"], two["rows"]) == ([25], [13, 13])
    assert two["losses"] == pytest.approx(one["losses"], rel=1e-4)
