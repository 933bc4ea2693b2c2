"""What a run says about itself, in `config.json` and in each checkpoint, and what may change."""

import dataclasses
import json
import os
import platform
import sys
from typing import Any

import kcv_train
from kcv_train.config import SETTINGS, Config
from kcv_train.data.splits.opening import identity
from kcv_train.data.splits.types import IndexedStore, Splits
from kcv_train.errors import UsageError
from kcv_train.runs.file_names import RECORD_VERSION, require_version
from kcv_train.runs.origin import Origin
from kcv_train.runtime.devices import Devices
from kcv_train.runtime.hosts import Hosts
from kcv_train.training.plan import Pace

Record = dict[str, Any]


def about(splits: Splits) -> Record:
    """Returns a classifier's part of the record."""
    return {
        "class_names": splits.train.class_names,
        "multi_label": splits.train.multi_label,
        "data": {"train": identity(splits.train), "validation": identity(splits.validation)},
        "random_access": isinstance(splits.train.store, IndexedStore),
    }


def describe(origin: Origin, config: Config, work: Record, devices: Devices, pace: Pace) -> Record:
    """Returns the record, as it would read back from JSON. `work` has the keys of `about`."""
    settings = {name: getattr(config, name) for name in SETTINGS}
    for name in ("data", "validation_data"):
        if not isinstance(settings[name], str | None):
            settings[name] = f"<{type(settings[name]).__name__} in memory>"
    libraries = [name for name in ("keras", "tensorflow", "jax", "numpy") if name in sys.modules]
    record: Record = {
        "format_version": RECORD_VERSION,
        "recipe": origin.recipe,
        "command": origin.command,
        "started_in": os.getcwd(),
        "settings": settings,
        "resolved": dataclasses.asdict(pace),
        **work,
        "hardware": dataclasses.asdict(devices.facts) | dataclasses.asdict(devices.plan),
        "versions": {
            "kcv_train": kcv_train.__version__,
            "python": platform.python_version(),
            **{name: sys.modules[name].__version__ for name in libraries},
        },
    }
    return json.loads(json.dumps(record))


def differences(old: Record, new: Record) -> list[str]:
    """Returns a line for each change that makes going on from `old` unsound."""
    # A setting newer than the stored run had, in effect, its default there.
    defaults = json.loads(json.dumps(dataclasses.asdict(Config())))
    before = {**defaults, **old["settings"]}
    fixed = [name for name, field in SETTINGS.items() if not field.metadata["free"]]
    # The same batch may be spelled another way. On other devices the stored rate is kept anyway.
    same_batch = new["resolved"]["global_batch_size"] == old["resolved"]["global_batch_size"]
    same_rate = new["resolved"]["learning_rate"] == old["resolved"]["learning_rate"]
    if same_batch and (same_rate or new["hardware"]["replicas"] != old["hardware"]["replicas"]):
        fixed = [name for name in fixed if name not in ("batch_size", "global_batch_size")]
    lines = [
        f"{name}: {before[name]!r} -> {new['settings'][name]!r}"
        for name in fixed
        if before[name] != new["settings"][name]
    ]
    tasks = old.get("task", {}), new.get("task", {})
    lines += [
        f"{name}: {tasks[0].get(name)!r} -> {tasks[1].get(name)!r}"
        for name in sorted({*tasks[0], *tasks[1]} - {"steps"})
        if tasks[0].get(name) != tasks[1].get(name)
    ]
    if any(tasks):
        return lines
    if old["class_names"] != new["class_names"]:
        changed = sorted(set(old["class_names"]) ^ set(new["class_names"]))
        lines.append(
            f"classes: {len(old['class_names'])} -> {len(new['class_names'])} "
            f"({', '.join(changed[:5]) or 'in another order'})"
        )
    for name, now in new["data"].items():
        then = old["data"][name]
        if then["examples"] != now["examples"]:
            lines.append(f"{name} data: {then['examples']} -> {now['examples']} examples")
        elif then != now:
            lines.append(f"{name} data: other images or labels, {now['examples']} as before")
    return lines


def length(run: Record) -> int:
    """Returns how long a run is set to be: in epochs or, for a multi-loss task, in steps."""
    return run["task"]["steps"] if "task" in run else run["settings"]["epochs"]


def require_same(old: Record, new: Record, where: str) -> None:
    require_version(old["format_version"], RECORD_VERSION, where)
    if lines := differences(old, new):
        raise UsageError(
            f"{where} holds a run with other settings or data, so it cannot be resumed:\n"
            + "".join(f"  {line}\n" for line in lines)
            + "Put those back to resume it, or start another run with --fresh."
        )


def require_agreement(mine: Record, hosts: Hosts) -> None:
    """Hosts that differ would take unequal steps, or overlapping shares of the data."""
    chief, *others = hosts.gather(mine)
    for index, other in enumerate(others, 1):
        lines = differences(chief, other)
        if length(other) != length(chief):
            lines.append("epochs")
        if other["random_access"] != chief["random_access"]:
            lines.append("data: local files on one, remote or compressed on the other")
        if lines:
            raise UsageError(
                f"Host {index} differs from host 0 in {'; '.join(lines)}. "
                "Give every host the same command and the whole dataset."
            )
