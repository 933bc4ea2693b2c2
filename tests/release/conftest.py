import json
import pathlib
import shutil

import pytest

FIXTURES = pathlib.Path(__file__).with_name("v1")


@pytest.fixture(scope="session")
def expected():
    """What the release computed from its own files."""
    return json.loads((FIXTURES / "expected.json").read_text())


@pytest.fixture(scope="session")
def interface():
    return json.loads((FIXTURES / "interface.json").read_text())


@pytest.fixture(autouse=True)
def in_a_copy_of_the_fixtures(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "v1"))
