"""Stopping and resuming, in this process."""

import contextlib
import errno
import json
import os
import pathlib
import shutil
import signal
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from fault_drill import outcome
from support.callbacks import Stop

import kcv_train
from kcv_train import UsageError
from kcv_train.errors import RunError
from kcv_train.runs import model_file
from kcv_train.utils import fs

FULL = dict(epochs=3, ema_decay=0.9, gradient_accumulation_steps=4, checkpoint_every_steps=4)


@pytest.fixture(scope="module")
def finished(settings, tmp_path_factory):
    """An uninterrupted run's folder, and the steps that its callback saw."""
    folder, watcher = tmp_path_factory.mktemp("whole") / "run", Stop()
    kcv_train.train(**{**settings, **FULL}, run_dir=folder, callbacks=[watcher])
    return folder, watcher.batches


@pytest.fixture
def copy(finished, train):
    """A copy of that run, at the place where a repeated command looks."""
    return pathlib.Path(shutil.copytree(finished[0], "runs/train"))


def checkpoints_of(folder):
    return sorted(path.name for path in pathlib.Path(folder, "checkpoints").glob("step-*"))


def test_signals_in_a_step_and_in_validation_save_and_the_run_ends_identical(
    train, finished, capsys
):
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        train(**FULL, callbacks=[Stop("step", 9, signal.SIGTERM)])
    assert "saved at step 9 in runs/train. To resume, repeat" in capsys.readouterr().err
    assert signal.getsignal(signal.SIGTERM) is handler
    closed = mock.Mock(**{"write.side_effect": BrokenPipeError, "isatty.return_value": False})
    with pytest.raises(KeyboardInterrupt), contextlib.redirect_stderr(closed):  # As with `| tee`.
        train(**FULL, callbacks=[Stop("validation", 2)])
    watcher = Stop()
    run = train(**FULL, callbacks=[watcher])
    assert "Resuming at step 12: 1 epochs and 6 steps done" in capsys.readouterr().err
    assert outcome(pathlib.Path(run.dir)) == outcome(finished[0])
    assert watcher.batches == finished[1]


def test_plateau_and_early_stopping_counters_survive_a_resume(train, capsys):
    flat = dict(
        learning_rate_schedule="ReduceOnPlateau",
        loss=lambda labels, probabilities: 1 + 0 * probabilities,
        early_stopping_patience=12,
        epochs=20,
        data=(np.arange(8 * 16 * 16, dtype="uint8").reshape(8, 16, 16), [0, 1] * 4),
        validation_data=(np.zeros((2, 16, 16), "uint8"), [0, 1]),
        crop_style="none",
        cutmix_alpha=0,
    )
    with pytest.raises(KeyboardInterrupt):
        train(**flat, callbacks=[Stop("step", 7)])
    run = train(**flat)
    assert run.history["learning_rate"] == pytest.approx([0.02] * 11 + [0.002] * 2)
    assert "Stopped early, after epoch 13" in capsys.readouterr().err


def test_a_damaged_newest_checkpoint_falls_back_to_the_one_before(train, copy, finished, capsys):
    assert checkpoints_of(copy) == [f"step-0000000{step}.npz" for step in (12, 16, 18)]
    newest = copy / "checkpoints/step-000000018.npz"
    data = bytearray(newest.read_bytes())
    data[len(data) // 2] ^= 1
    newest.write_bytes(data)
    for name in ("results.json", "last.keras"):
        (copy / name).unlink()
    (copy / "checkpoints/notes.txt").write_text("mine")
    train(**FULL)
    err = capsys.readouterr().err
    assert "step-000000018.npz is damaged" in err and "Resuming at step 16" in err
    assert outcome(copy) == outcome(finished[0])
    assert (copy / "checkpoints/notes.txt").exists()


def test_a_finished_run_trains_nothing(train, copy, capsys):
    watcher, before = Stop(), (copy / "best.keras").stat().st_mtime_ns
    run = train(**FULL, callbacks=[watcher], weights_path="new.weights.h5")
    assert "already finished" in capsys.readouterr().err
    run.model.load_weights("new.weights.h5")
    assert not watcher.batches and run.history["epoch"] == [1, 2, 3]
    assert (copy / "best.keras").stat().st_mtime_ns == before


def test_more_epochs_continue_a_run_and_a_better_best_model_stays(train, copy, capsys):
    data = (copy / "best.keras").read_bytes()
    metadata = model_file.metadata_of(data)
    metadata["metrics"].update(val_accuracy=1.0, val_loss=0.0)
    better = model_file.keras_bytes(model_file.load(data), metadata)
    (copy / "best.keras").write_bytes(better)
    run = train(**{**FULL, "epochs": 5, "keep_every_epochs": 4, "keep_checkpoints": 2})
    assert "set to 3 epochs and is now set to 5. The warm-up" in capsys.readouterr().err
    assert run.dir == "runs/train" and run.history["epoch"] == [1, 2, 3, 4, 5]
    kept = (copy / "best.keras").read_bytes()
    assert model_file.with_json(kept, "kcv_train.json", metadata) == model_file.with_json(
        better, "kcv_train.json", metadata
    )
    assert model_file.metadata_of(kept)["metrics"] == metadata["metrics"]
    assert checkpoints_of(copy) == [
        "step-000000024-keep.npz",
        "step-000000028.npz",
        "step-000000030.npz",
    ]


def test_other_settings_or_data_are_refused_with_the_difference(train, copy, records, tmp_path):
    with pytest.raises(UsageError, match=r"momentum: 0.9 -> 0.5\n  seed: 0 -> 1\n"):
        train(**FULL, run_dir=copy, seed=1, momentum=0.5)
    from kcv_train.data import demo

    demo.write_demo_records("other", image_size=24, classes=4, train=48, validation=21, seed=1)
    with pytest.raises(UsageError, match="train data: other images or labels"):
        train(**FULL, run_dir=copy, data="other")
    moved = shutil.copytree(records, tmp_path / "moved")
    assert train(**FULL, run_dir=copy, data=moved).dir == str(copy)


def test_a_folder_of_someone_else_s_files_or_of_a_newer_release_is_refused(train, copy):
    pathlib.Path("mine").mkdir()
    pathlib.Path("mine/config.json").write_text("{}")
    with pytest.raises(UsageError, match=r"holds config\.json but is not a run folder"):
        train(run_dir="mine")
    stored = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps({**stored, "format_version": 2}))
    with pytest.raises(UsageError, match="format version 2"):
        train(**FULL, run_dir=copy)


def test_a_full_disk_is_explained_and_the_run_resumes(train, finished, monkeypatch):
    sync = os.fsync

    def fill_up(descriptor):
        if any(pathlib.Path("runs/train/checkpoints").glob(f".step-000000008.*{fs.PARTIAL}")):
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="the disk is full"):
        patch.setattr(os, "fsync", fill_up)
        train(**FULL)
    assert checkpoints_of("runs/train") == ["step-000000004.npz", "step-000000006.npz"]
    assert outcome(pathlib.Path(train(**FULL).dir)) == outcome(finished[0])


def test_a_remote_run_resumes_although_a_rename_was_cut_off(train, finished, tmp_path):
    remote = f"ram://{tmp_path.name}/run"
    with pytest.raises(KeyboardInterrupt):
        train(**FULL, run_dir=remote, callbacks=[Stop("step", 9)])
    newest = f"{remote}/checkpoints/step-000000009.npz"
    fs.write(newest, fs.read_if_exists(newest)[:1000])
    train(**FULL, run_dir=remote)
    for name in ("best.keras", "last.keras", "metrics.csv"):
        (tmp_path / name).write_bytes(fs.read_if_exists(f"{remote}/{name}"))
    assert outcome(tmp_path) == outcome(finished[0])
    assert not pathlib.Path("ram:").exists()


def test_a_backup_path_outlives_its_run_folder(train, copy, capsys):
    shutil.move(copy / "checkpoints", "backup")
    last = outcome(copy)
    (copy / "results.json").unlink()
    with pytest.raises(UsageError, match=r"trained for 3 epochs, but .* has no checkpoint"):
        train(**FULL)
    shutil.rmtree("runs")
    with pytest.raises(UsageError, match="holds another run's checkpoints"):
        train(**FULL, backup_path="backup", fresh=True)
    run = train(**FULL, backup_path="backup")
    assert "Resuming at step 18" in capsys.readouterr().err
    now = outcome(pathlib.Path(run.dir))
    assert (now["last.keras"], now["metrics"]) == (last["last.keras"], last["metrics"])
    pathlib.Path(run.dir, "results.json").unlink()
    train(**FULL)  # The run remembers where they were.
    assert "Resuming at step 18" in capsys.readouterr().err


def test_time_decides_saves_and_a_dataset_that_cannot_seek_says_so(train, capsys):
    rng = np.random.default_rng(0)
    images, labels = rng.integers(0, 256, (24, 16, 16, 3), "uint8"), np.arange(24) % 2
    own = dict(
        data=tf.data.Dataset.from_tensor_slices((images, labels)),
        validation_data=(images[:5], labels[:5]),
        num_examples=24,
        class_names=["a", "b"],
    )
    with pytest.raises(KeyboardInterrupt):
        train(**own, checkpoint_every_minutes=1e-9, callbacks=[Stop("step", 2)])
    assert checkpoints_of("runs/train") == ["step-000000001.npz", "step-000000002.npz"]
    assert train(**own, keep_every_hours=1e-9).history["epoch"] == [1, 2]
    assert "its order is not exact" in capsys.readouterr().err
    assert checkpoints_of("runs/train") == [f"step-00000000{n}-keep.npz" for n in (3, 4, 5, 6)]
