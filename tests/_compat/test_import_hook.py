import importlib
import importlib.util
import sys
import zipfile

import pytest

from kcv_train._compat.import_hook import after_import


@pytest.mark.parametrize("zipped", [False, True])
def test_the_hook_fires_once_after_the_import_and_leaves_no_trace(zipped, tmp_path, monkeypatch):
    if zipped:
        with zipfile.ZipFile(tmp_path := tmp_path / "packages.zip", "w") as archive:
            archive.writestr("late.py", "value = 7")
    else:
        (tmp_path / "late.py").write_text("value = 7")
    monkeypatch.syspath_prepend(tmp_path)
    finders, seen = list(sys.meta_path), []
    after_import("late", lambda: seen.append(sys.modules["late"].value))
    assert importlib.util.find_spec("late").loader.get_source("late") and not seen
    module = importlib.import_module("late")
    assert seen == [7] and sys.meta_path == finders
    assert "kcv_train" not in type(module.__spec__.loader).__module__
    after_import("late", lambda: seen.append("at once"))
    assert seen == [7, "at once"] and sys.meta_path == finders
    del sys.modules["late"]
