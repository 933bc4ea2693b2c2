"""Sends a command's results to standard output or to a file."""

import os
import sys
from collections.abc import Iterable

from kcv_train.errors import RunError, UsageError
from kcv_train.utils.fs import is_remote

_BY_SUFFIX = {".csv": "csv", ".json": "json", ".jsonl": "json", ".ndjson": "json"}
_OUR_STARTS = (b"path,label,probability", b'{"path": ', b"Image  ")


def format_of(path: str) -> str | None:
    return _BY_SUFFIX.get(os.path.splitext(path)[1].lower())


def require_usable(path: str) -> None:
    """Refuses, before any work, a file that cannot be written or that should not be replaced."""
    if is_remote(path):
        raise UsageError(f"`output` must be a local file. Received: {path}.")
    if os.path.isdir(path) or path.endswith("/"):
        raise UsageError(f"`output` is the folder {path}. Name a file, such as results.csv.")
    if not os.path.isdir(os.path.dirname(path) or "."):
        raise UsageError(f"The folder of {path} does not exist. Make it, or change `output`.")
    try:
        with open(path if os.path.isfile(path) else os.devnull, "r+b") as file:
            start = file.read(512)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Change `output`.") from None
    # Such as a dataset's labels, or the first image after `--output *.jpg`.
    if start and not start.startswith(_OUR_STARTS):
        raise UsageError(
            f"{path} holds something other than predictions, and would be overwritten. "
            "Change `output`."
        )


def write(lines: Iterable[str], path: str | None = None) -> None:
    """Writes each line as it comes."""
    try:
        if path is None:
            encoding = sys.stdout.encoding or "utf-8"
            for line in lines:
                print(line.encode(encoding, "backslashreplace").decode(encoding), flush=True)
        else:
            with open(path, "w", encoding="utf-8") as file:
                file.writelines(f"{line}\n" for line in lines)
    except BrokenPipeError:  # The reader has seen enough; `cli.main` ends quietly.
        raise
    except OSError as error:
        raise RunError(f"Could not write {path or 'the results'}: {error.strerror}.") from None
