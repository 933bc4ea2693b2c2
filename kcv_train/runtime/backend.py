"""Selects the Keras backend, which has to happen before Keras or TensorFlow is imported."""

import contextlib
import importlib
import json
import os
import pathlib
import platform
import random
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

from kcv_train.config import Config
from kcv_train.errors import UsageError
from kcv_train.runtime import determinism, hardware, machine

#: Whether this process is the `kcv-train` command, so that no caller's code runs in it.
owns_process = False
#: The pip packages that each install the module `tensorflow`, into the same folder.
_TENSORFLOW_PACKAGES = ("tensorflow", "tensorflow-cpu", "tensorflow-tpu", "tf-nightly")


def select(config: Config, training: bool = False) -> str:
    """Chooses the backend and loads Keras with it. Returns its name."""
    backend = hardware.choose_backend(
        config,
        _loaded(),
        os.environ.get("KERAS_BACKEND"),
        _keras_default() if machine.is_installed("tensorflow") else "jax",
        machine.attached_accelerator(),
    )
    if backend == "jax" and not machine.is_installed("jax"):
        raise UsageError(
            'This run needs JAX, which is not installed. In the checkout, pip install ".[jax]" '
            '(".[cuda]" for GPUs, ".[tpu]" for a TPU).'
        )
    if training and owns_process and "tensorflow" not in sys.modules:
        for name, value in _variables_for_training(config, backend).items():
            os.environ.setdefault(name, value)
    with _variable("KERAS_BACKEND", backend):
        if backend == "tensorflow" or machine.is_installed("tensorflow"):
            load_tensorflow_quietly()
        importlib.import_module("keras")
    if config.deterministic:
        determinism.turn_on(backend)
    return backend


def _variables_for_training(config: Config, backend: str) -> dict[str, str]:
    """TensorFlow's settings that speed up a run, but could slow down a caller's own code."""
    if backend == "jax":
        # TensorFlow then only reads data, an image to a thread. Compiled kernels would still pass
        # each image on to the threads that share an op, and oneDNN's rewrites slow each start.
        return {"TF_NUM_INTRAOP_THREADS": "1", "TF_ENABLE_ONEDNN_OPTS": "0"}
    # By itself TensorFlow uses oneDNN only with AVX-512. With AVX2 it trains faster too, but
    # convolves a batch of one some 200 times slower.
    batch = (config.global_batch_size or config.batch_size) // (config.virtual_devices or 1)
    if batch > 1 and (sys.platform, platform.machine()) == ("linux", "x86_64"):
        return {"TF_ENABLE_ONEDNN_OPTS": "1"}
    return {}


@contextlib.contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    """Sets an environment variable temporarily, for a library that reads it as it loads."""
    before, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


def load_tensorflow_quietly() -> None:
    """Imports TensorFlow with its log off, unless the user has set a level or imported it."""
    if not machine.is_installed("tensorflow"):
        raise UsageError("This needs TensorFlow, which is not installed: pip install tensorflow")
    if "tensorflow" in sys.modules:
        return
    quiet = os.environ.get("TF_CPP_MIN_LOG_LEVEL", "3") == "3"
    try:
        with _tensorflow_silenced() if quiet else contextlib.nullcontext():
            importlib.import_module("tensorflow")
    except ImportError as error:
        found = machine.versions(*_TENSORFLOW_PACKAGES)
        if len(set(found.values())) < 2:
            raise
        packages = " and ".join(f"{name} {version}" for name, version in found.items())
        raise UsageError(
            f"TensorFlow cannot be imported, because {packages} are installed over each other. "
            f"Run: pip uninstall -y {' '.join(found)} && pip install tensorflow"
        ) from error


@contextlib.contextmanager
def _tensorflow_silenced() -> Iterator[None]:
    """Its notices while loading ignore the level. They are shown only if loading fails."""
    sys.stderr.flush()
    real = os.dup(2)
    with tempfile.TemporaryFile() as held, _variable("TF_CPP_MIN_LOG_LEVEL", "3"):
        os.dup2(held.fileno(), 2)
        try:
            yield
        except Exception:
            held.seek(0)
            os.write(real, held.read())
            raise
        finally:
            os.dup2(real, 2)
            os.close(real)


def quick_initializers() -> contextlib.AbstractContextManager[Any]:
    """JAX's usual generator can take seconds to compile for each small kernel that is drawn."""
    if _loaded() != "jax":
        return contextlib.nullcontext()
    import jax

    return jax.threefry_partitionable(False)


@contextlib.contextmanager
def keeping_random_state() -> Iterator[None]:
    """Restores Python's and NumPy's global generators, which a run seeds."""
    import numpy as np

    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _loaded() -> str | None:
    return sys.modules["keras"].backend.backend() if "keras" in sys.modules else None


def _keras_default() -> str:
    home = pathlib.Path(os.environ.get("KERAS_HOME") or "~/.keras").expanduser()
    try:
        return json.loads((home / "keras.json").read_text())["backend"]
    except (OSError, ValueError, KeyError):
        return "tensorflow"
