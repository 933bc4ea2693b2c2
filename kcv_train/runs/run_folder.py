"""Where a run's files are, and which folder a command belongs to."""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Iterator
from typing import Any

from kcv_train.config import Config
from kcv_train.errors import UsageError
from kcv_train.paths import is_remote
from kcv_train.runs import checkpoints, lock, record
from kcv_train.runs.file_names import RECORD_VERSION
from kcv_train.runs.record import Record
from kcv_train.training import storage
from kcv_train.utils import log

_FILES = (
    "config.json",
    "metrics.csv",
    "results.json",
    "best.keras",
    "last.keras",
    "report.html",
    "augmented.png",
)
_WEIGHTS = "best.weights.h5"
_PATH_SETTINGS = ("run_dir", "backup_path", "weights_path", "tensorboard_path")


@dataclasses.dataclass(frozen=True)
class RunFolder:
    dir: str
    checkpoints: str
    tensorboard: str
    weights: str

    def path(self, name: str) -> str:
        return storage.join(self.dir, name)

    @property
    def has_remote_files(self) -> bool:
        return any(map(is_remote, (self.dir, self.checkpoints, self.weights, self.tensorboard)))

    def read_json(self, name: str) -> dict[str, Any] | None:
        return _read_json(self.path(name))

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Makes the folders and keeps other processes out of them."""
        self.make()
        with contextlib.ExitStack() as stack:
            stack.enter_context(lock.held(self.dir))
            if os.path.realpath(self.checkpoints) != os.path.realpath(self.dir):
                stack.enter_context(lock.held(self.checkpoints))
            yield

    def make(self) -> None:
        weights = os.path.dirname(self.weights) or "."
        folders = (self.dir, self.checkpoints, weights, self.tensorboard)
        for folder, setting in zip(folders, _PATH_SETTINGS, strict=True):
            storage.make_writable(folder, setting)


def require_usable_paths(config: Config) -> None:
    for setting in _PATH_SETTINGS:
        storage.require_reachable(getattr(config, setting) or "", setting)
    if (config.weights_path or "").endswith(".keras"):
        raise UsageError(
            "`weights_path` must be a folder or end in .weights.h5, .h5 or .hdf5. "
            "The whole model is saved as best.keras in the run folder."
        )


def at(folder: str, config: Config) -> RunFolder:
    weights = config.weights_path or folder
    if not (config.weights_path and weights.endswith((".h5", ".hdf5"))):
        weights = storage.join(weights, _WEIGHTS)
    return RunFolder(
        dir=folder,
        checkpoints=config.backup_path or storage.join(folder, "checkpoints"),
        tensorboard=config.tensorboard_path or storage.join(folder, "tensorboard"),
        weights=weights,
    )


def choose(config: Config, wanted: Record) -> str:
    """Returns the folder of the run that this command repeats, or else a new one."""
    base = (config.run_dir or os.path.join("runs", wanted["recipe"])).rstrip("/") or "/"
    if config.dry_run:
        return storage.join(base, "dry_run") if config.run_dir else f"{base}-dry-run"
    if config.fresh and config.backup_path and checkpoints.names_in(config.backup_path):
        raise UsageError(
            f"--fresh starts a new run, but {config.backup_path} holds another's checkpoints. "
            "Choose another `backup_path`."
        )
    if config.run_dir and not (config.fresh and taken(base)):
        if (held := taken(base)) and stored_run(base, config.backup_path) is None:
            raise UsageError(
                f"{base} holds {', '.join(held)} but is not a run folder, and they would be "
                "overwritten. Choose another `run_dir`."
            )
        return base
    if not config.fresh:
        newest_first = (name for _, name in sorted(numbered(base).items(), reverse=True))
        lengths = {name: length_if_same(name, wanted) for name in newest_first}
        same = [name for name, count in lengths.items() if count == record.length(wanted)]
        shorter = [
            name for name, count in lengths.items() if count and count < record.length(wanted)
        ]
        if same or shorter:
            return (same or shorter)[0]
    folder = next_free(base)
    if config.run_dir:
        log.info(f"{base} already holds a run; the fresh one goes to {folder}.")
    return folder


def length_if_same(folder: str, wanted: Record) -> int | None:
    """Returns the length that the folder's run was set to, if it is otherwise the wanted one."""
    run = stored_run(folder)
    if not run or run["format_version"] > RECORD_VERSION or record.differences(run, wanted):
        return None
    return record.length(run)


def next_free(base: str) -> str:
    existing = numbered(base)
    return f"{base}{max(existing) + 1}" if existing else base


def taken(folder: str) -> list[str]:
    return [name for name in (*_FILES, _WEIGHTS) if storage.exists(storage.join(folder, name))]


def numbered(base: str) -> dict[int, str]:
    """Returns the existing folders among `base`, `base2`, ... by their number."""
    parent, name = base.rsplit("/", 1) if is_remote(base) else os.path.split(base)
    pattern = re.compile(re.escape(name) + r"([2-9]|[1-9]\d+)?")
    matches = filter(None, map(pattern.fullmatch, storage.names_in(parent or ".")))
    found = {int(match[1] or 1): base + (match[1] or "") for match in matches}
    return {1: base, **found} if storage.exists(base) else found


def stored_run(folder: str, backup_path: str | None = None) -> Record | None:
    run = _read_json(storage.join(folder, "config.json"))
    saved_in = backup_path or storage.join(folder, "checkpoints")
    if run is None and (data := _whole_checkpoint(saved_in)):
        return checkpoints.decode(data).state["record"]  # A remote rename may have been cut off.
    return run if run and {"format_version", "settings", "resolved"} <= run.keys() else None


def _whole_checkpoint(folder: str) -> bytes | None:
    files = (storage.read(storage.join(folder, name)) for name in checkpoints.names_in(folder))
    return next((data for data in files if data and checkpoints.is_whole(data)), None)


def _read_json(path: str) -> dict[str, Any] | None:
    try:
        value = json.loads(storage.read(path) or "null")
    except ValueError:
        return None
    return value if isinstance(value, dict) else None
