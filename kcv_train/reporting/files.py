"""The report's files. Only a remote folder needs TensorFlow, so a local page is made without it."""

import contextlib
import json
import os
import pathlib
import posixpath
from collections.abc import Iterator
from typing import Any

from kcv_train.errors import UsageError, reason
from kcv_train.paths import PARTIAL, is_remote
from kcv_train.runs.file_names import require_version
from kcv_train.utils import log


def exists(path: str) -> bool:
    if is_remote(path):
        from kcv_train.training import storage

        return storage.exists(path)
    return os.path.exists(path)


def read(path: str) -> bytes | None:
    """Returns a file's bytes, or None if there is no such file."""
    if is_remote(path):
        from kcv_train.training import storage

        storage.require_reachable(path, "RUN")
        return storage.read(path)
    try:
        return pathlib.Path(path).read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None


def read_json(path: str, known_version: int) -> dict[str, Any] | None:
    """Returns the object in a file, or None if the file is missing or damaged."""
    try:
        value = json.loads(read(path) or "null")
    except ValueError:
        return None
    if not isinstance(value, dict) or not isinstance(version := value.get("format_version"), int):
        return None
    require_version(version, known_version, path)
    return value


def write(path: str, data: bytes) -> None:
    """Replaces a file whole, and makes its folder. A live run may be writing the same file."""
    if is_remote(path):
        from kcv_train.training import storage

        storage.require_reachable(path, "output")
        storage.make_writable(posixpath.dirname(path), "output")
        storage.write(path, data)
        return
    partial = pathlib.Path(f"{path}.{os.getpid()}{PARTIAL}")
    partial.parent.mkdir(parents=True, exist_ok=True)
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def harmless(what: str) -> Iterator[None]:
    """Turns any failure into a warning: a report must never cost the trained model."""
    try:
        yield
    except Exception as error:
        log.warn(f"Could not {what} ({reason(error)}). The model is not affected.")
