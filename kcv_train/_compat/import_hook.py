"""Runs code once another package has been imported, which Python has no public API for."""

import importlib.abc
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


def after_import(package: str, action: Callable[[], None]) -> None:
    """Calls `action` now if the package is imported, or else as soon as it is."""
    if package in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Hook(package, action))


class _Hook(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Stands in for the package's loader during one import, and leaves no trace of that."""

    def __init__(self, package: str, action: Callable[[], None]) -> None:
        self._package, self._action = package, action
        self._loader: Any = None

    def find_spec(
        self, name: str, path: Any = None, target: Any = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != self._package or self not in sys.meta_path:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.loader:
            self._loader, spec.loader = spec.loader, self
        return spec

    def __getattr__(self, name: str) -> Any:
        """Serves callers that look the package up only to ask its loader for files."""
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        self._action()
