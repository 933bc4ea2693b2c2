"""Choosing a run folder, its lock, and writes in the background."""

import dataclasses
import json
import pathlib
import socket
import subprocess
import sys
import threading
import time
from unittest import mock

import numpy as np
import pytest

from kcv_train import Config, UsageError
from kcv_train.errors import RunError
from kcv_train.runs import checkpoints, lock
from kcv_train.runs import record as records
from kcv_train.runs.naming import FolderNaming
from kcv_train.runs.train_state import TrainState
from kcv_train.runs.writer import Writer
from kcv_train.training import job, plan
from kcv_train.utils import fs


def record(**settings):
    config = Config(**settings)
    return records.RunRecord(
        settings=records.settings_of(config),
        resolved=plan.resolve(config, 1, 640),
        hardware={"replicas": 1},
        class_names=["a", "b"],
        data={"train": {"examples": 9, "fingerprint": "f"}},
    )


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"epochs": 5}, "runs/imagenet10"),
        ({"epochs": 3}, "runs/imagenet"),
        ({"epochs": 9}, "runs/imagenet10"),
        ({"epochs": 2}, "runs/imagenet12"),
        ({"epochs": 5, "seed": 1}, "runs/imagenet11"),
        ({"epochs": 5, "seed": 2}, "runs/imagenet12"),
        ({"epochs": 5, "checkpoint_every_steps": 7}, "runs/imagenet10"),
        ({"epochs": 5, "batch_size": 8, "global_batch_size": 32}, "runs/imagenet12"),
        ({"epochs": 5, "global_batch_size": 32}, "runs/imagenet10"),
        ({"epochs": 5, "fresh": True}, "runs/imagenet12"),
        ({"run_dir": "runs/imagenet2/"}, "runs/imagenet2"),
        ({"run_dir": "runs/imagenet2", "fresh": True}, "runs/imagenet22"),
        ({"run_dir": "new", "fresh": True}, "new"),
    ],
)
def test_a_command_finds_its_own_run(settings, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, epochs, seed in (("", 3, 0), (2, 5, 0), (10, 5, 0), (11, 5, 1)):
        folder = pathlib.Path(f"runs/imagenet{number}")
        folder.mkdir(parents=True)
        (folder / "config.json").write_text(json.dumps(record(epochs=epochs, seed=seed).to_json()))
    config = Config(**settings)
    assert FolderNaming.of(config, "imagenet").choose(config, record(**settings)) == expected


def test_hosts_with_different_data_are_refused():
    mine = record()
    other = dataclasses.replace(mine, data={"train": {"examples": 8, "fingerprint": "g"}}).to_json()
    job._require_agreement(mine, mock.Mock(gather=lambda value: [value, value]))
    with pytest.raises(UsageError, match="Host 1 differs from host 0 in train data: 9 -> 8"):
        job._require_agreement(mine, mock.Mock(gather=lambda value: [value, other]))


def test_every_cut_and_flipped_bit_of_a_checkpoint_is_noticed():
    stored = checkpoints.Checkpoint(
        record(), TrainState(3), {"a": [1.5]}, {}, {"model/0": np.arange(6.0).reshape(2, 3)}
    )
    data = checkpoints.encode(stored)
    read = checkpoints.decode(data)
    assert checkpoints.is_whole(data) and (read.train_state.step, read.callbacks) == (
        3,
        {"a": [1.5]},
    )
    np.testing.assert_array_equal(read.arrays["model/0"], stored.arrays["model/0"])
    for index in range(len(data)):
        assert not checkpoints.is_whole(data[:index])
        assert not checkpoints.is_whole(data[:index] + bytes([data[index] ^ 4]) + data[index + 1 :])


def test_a_live_process_keeps_others_out_and_a_killed_one_does_not(tmp_path):
    hold = "import fcntl, sys; f = open(sys.argv[1], 'a'); fcntl.flock(f, 2); print(); input()"
    command = [sys.executable, "-u", "-c", hold, tmp_path / lock.NAME]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(UsageError, match="in use"), lock.held(str(tmp_path)):
            pass
        holder.kill()
    with lock.held(str(tmp_path)), pytest.raises(UsageError, match="in use"):
        lock.held(str(tmp_path)).__enter__()


@pytest.mark.parametrize("host", [socket.gethostname(), "elsewhere"])
def test_a_remote_lease_holds_while_it_beats(host, tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.2)
    folder = f"ram://{tmp_path.name}"
    path = fs.join(folder, lock.NAME)
    dead = {"host": host, "pid": 1, "started": 0, "token": "old", "beat": 0}
    fs.write(path, json.dumps(dead).encode())
    with lock.held(folder), pytest.raises(UsageError, match="in use by process"):
        lock.held(folder).__enter__()
    assert not fs.exists(path)


def test_a_process_whose_lease_was_taken_stops_and_leaves_it(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.05)
    folder = f"ram://{tmp_path.name}"
    rival = json.dumps({"host": "elsewhere", "pid": 7, "token": "new"}).encode()
    with pytest.raises(RunError, match="taken over by process 7"), lock.held(folder):
        monkeypatch.setattr(fs, "read_if_exists", lambda path: rival)
        for _ in range(1000):
            time.sleep(0.02)
            lock.require_held()
    assert fs.exists(fs.join(folder, lock.NAME))
    lock.require_held()


def test_uploads_do_not_hold_up_the_caller_and_none_follows_a_failure(tmp_path):
    writer, gate = Writer(background=True), threading.Event()
    writer.do(gate.wait)
    writer.write(str(tmp_path / "first"), b"1")
    writer.write(str(tmp_path / "no folder" / "second"), b"2")
    writer.write(str(tmp_path / "third"), b"3")
    assert not list(tmp_path.iterdir())
    gate.set()
    with pytest.raises(RunError, match=r"Could not write .*second"):
        writer.wait()
    writer.close()
    assert [path.name for path in tmp_path.iterdir()] == ["first"]
