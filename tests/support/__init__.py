"""What tests in several folders share."""

import os
import pathlib

import pytest

CHECKOUT = pathlib.Path(__file__).resolve().parents[2]
SHARED_DATA = CHECKOUT.parent / "shared" / "data"


def missing(reason):
    """Skips a test for want of something that CI always has."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)
