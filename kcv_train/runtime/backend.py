"""Settles the Keras backend, which has to happen before Keras or TensorFlow is imported."""

import importlib.util
import json
import os
import pathlib
import platform
import sys
import tempfile

from kcv_train.config import Config
from kcv_train.errors import UsageError
from kcv_train.runtime import hardware, machine

#: Whether the process is our command's, so that no one else's code runs in it.
owns_process = False


def settle(config: Config, training: bool = False) -> str:
    """Chooses the backend and tells Keras. Returns its name."""
    loaded = sys.modules["keras"].backend.backend() if "keras" in sys.modules else None
    backend = hardware.choose_backend(
        config,
        loaded,
        os.environ.get("KERAS_BACKEND"),
        _keras_default(),
        machine.attached_accelerator(),
    )
    if backend == "jax" and importlib.util.find_spec("jax") is None:
        raise UsageError(
            'This run needs JAX, which is not installed. In the checkout, pip install ".[jax]" '
            '(".[cuda]" for GPUs, ".[tpu]" for a TPU).'
        )
    os.environ["KERAS_BACKEND"] = backend
    if owns_process and "tensorflow" not in sys.modules:
        # By itself TensorFlow uses oneDNN only with AVX-512. With AVX2 it trains faster too, but
        # convolves a batch of one some 200 times slower, which a caller's own code might meet.
        batch = (config.global_batch_size or config.batch_size) // (config.virtual_devices or 1)
        if training and batch > 1 and (sys.platform, platform.machine()) == ("linux", "x86_64"):
            os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    load_tensorflow_quietly()
    return backend


def load_tensorflow_quietly() -> None:
    """Turns its log off, unless the user has set a level or loaded it already.

    Its notices while loading ignore the level. They are shown only if loading fails.
    """
    if "tensorflow" in sys.modules or os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") != "3":
        return
    sys.stderr.flush()
    real = os.dup(2)
    with tempfile.TemporaryFile() as held:
        os.dup2(held.fileno(), 2)
        try:
            importlib.import_module("tensorflow")
        except Exception:
            held.seek(0)
            os.write(real, held.read())
            raise
        finally:
            os.dup2(real, 2)
            os.close(real)


def _keras_default() -> str:
    home = pathlib.Path(os.environ.get("KERAS_HOME") or "~/.keras").expanduser()
    try:
        return json.loads((home / "keras.json").read_text())["backend"]
    except (OSError, ValueError, KeyError):
        return "tensorflow"
