"""Runs the tests that are marked for JAX, in a process of their own: a process has one backend."""

import os
import re
import subprocess
import sys

from support import CHECKOUT


def test_the_tests_marked_for_jax_pass_on_it():
    files = [
        path
        for path in (CHECKOUT / "tests").rglob("test_*.py")
        if re.search(r"^@pytest.mark.(also_)?on_jax", path.read_text(), re.MULTILINE)
    ]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-m", "on_jax or also_on_jax", *files],
        env={**os.environ, "KERAS_BACKEND": "jax"},
        cwd=CHECKOUT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout
