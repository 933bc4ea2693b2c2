"""What a call leaves changed in its process."""

import os
import random
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

from kcv_train import Config, UsageError
from kcv_train.runtime import backend

THREADS, ONEDNN = "TF_NUM_INTRAOP_THREADS", "TF_ENABLE_ONEDNN_OPTS"


@pytest.mark.parametrize("name", ["tensorflow", "jax"])
def test_loading_the_backend_prints_nothing_and_leaves_the_environment(name):
    code = """
import os, sys
from kcv_train import Config
from kcv_train.runtime import backend
before = dict(os.environ)
backend.select(Config(backend=sys.argv[1]))
import keras
keras.ops.ones(1)
assert keras.backend.backend() == sys.argv[1]
assert not {"KERAS_BACKEND", "TF_CPP_MIN_LOG_LEVEL"} & (os.environ.keys() - before.keys())
"""
    unset = {
        k: v for k, v in os.environ.items() if k not in ("TF_CPP_MIN_LOG_LEVEL", "KERAS_BACKEND")
    }
    done = subprocess.run(
        [sys.executable, "-c", code, name], env=unset, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("name", "is_command", "users", "expected"),
    [
        ("jax", True, {}, {THREADS: "1", ONEDNN: "0"}),
        ("jax", True, {THREADS: "4"}, {THREADS: "4", ONEDNN: "0"}),
        ("jax", False, {}, {}),
        ("tensorflow", True, {}, {ONEDNN: "1"}),
        ("tensorflow", True, {ONEDNN: "0"}, {ONEDNN: "0"}),
        ("tensorflow", False, {}, {}),
    ],
)
def test_only_the_command_sets_tensorflow_s_variables_and_keeps_the_user_s(
    name, is_command, users, expected, monkeypatch
):
    monkeypatch.setattr(os, "environ", dict(users))
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setattr(backend, "owns_process", is_command)
    monkeypatch.setattr(backend, "load_tensorflow_quietly", lambda: None)
    monkeypatch.setattr(backend, "importlib", mock.Mock())
    for module in ("tensorflow", "keras"):
        monkeypatch.delitem(sys.modules, module, raising=False)
    backend.select(Config(backend=name), training=True)
    assert os.environ == expected


def test_a_missing_tensorflow_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(UsageError, match="pip install tensorflow"):
        backend.select(Config(backend="tensorflow"))


@pytest.mark.parametrize("level", ["3", "0"])
def test_tensorflow_installed_over_tensorflow_cpu_is_explained(level, tmp_path, monkeypatch):
    (tmp_path / "tensorflow.py").write_text(
        "raise ImportError('_pywrap_tensorflow_lite_metrics_wrapper.so: undefined symbol')"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "tensorflow", raising=False)
    monkeypatch.setenv("TF_CPP_MIN_LOG_LEVEL", level)
    with pytest.raises(ImportError, match="undefined symbol"):
        backend.load_tensorflow_quietly()
    (tmp_path / "tensorflow_cpu-2.19.0.dist-info").mkdir()
    (tmp_path / "tensorflow_cpu-2.19.0.dist-info/METADATA").write_text(
        "Name: tensorflow_cpu\nVersion: 2.19.0\n"
    )
    os.utime(tmp_path, (0, 0))  # Python keeps a folder's listing until its time changes.
    with pytest.raises(UsageError, match=r"cpu 2\.19\.0 .* uninstall -y tensorflow tensorflow-cpu"):
        backend.load_tensorflow_quietly()


def test_a_run_puts_the_global_random_generators_back(train):
    def draws(between):
        random.seed(5)
        np.random.seed(5)
        between()
        return random.random(), np.random.random()

    assert draws(lambda: train(epochs=1)) == draws(lambda: None)
