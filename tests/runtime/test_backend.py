"""What a call leaves changed in its process."""

import os
import random
import subprocess
import sys

import numpy as np
import pytest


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


def test_a_run_puts_the_global_random_generators_back(train):
    def draws(between):
        random.seed(5)
        np.random.seed(5)
        between()
        return random.random(), np.random.random()

    assert draws(lambda: train(epochs=1)) == draws(lambda: None)
