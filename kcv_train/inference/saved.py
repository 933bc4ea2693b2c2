"""Finds and reads a saved model, and the run that made it."""

import contextlib
import dataclasses
import io
import json
import os
import zipfile
from typing import Any

import keras

from kcv_train.config import FRAMING
from kcv_train.data.sources import fs
from kcv_train.errors import UsageError, did_you_mean
from kcv_train.runs import file_names, model_file
from kcv_train.runs.file_names import KERAS_CONFIG, require_version
from kcv_train.utils import log

KINDS = "Give a run folder, a .keras file or hf://owner/name."
_MIXED = ("mixed_float16", "mixed_bfloat16")


@dataclasses.dataclass(frozen=True)
class Saved:
    """A `.keras` file. `note` is None if it is not ours, and `record` if it is outside its run."""

    path: str
    data: bytes = dataclasses.field(repr=False)
    note: dict[str, Any] | None
    run_dir: str | None = None
    record: dict[str, Any] | None = None


def find(path: str) -> Saved:
    """Reads a `.keras` file, or the best model of a run folder."""
    fs.check_scheme(path)
    try:
        exists = fs.exists(path)
    except fs.READ_ERRORS as error:
        raise fs.unreadable(path, error) from None
    if not exists:
        parent, name = os.path.split(path.removesuffix("/"))
        near = fs.entries(parent or ".") if fs.is_dir(parent or ".") else ([], [])
        hint = did_you_mean(name, [*near[0], *near[1]]) or f" {KINDS}"
        raise UsageError(f"The model {path} does not exist.{hint}")
    saved = _best_in(path) if fs.is_dir(path) else _file(path)
    if saved.note is None:
        return saved
    if not {"class_names", "multi_label", *FRAMING} <= saved.note.keys():
        raise UsageError(f"{saved.path} was not trained as a classifier: it names no classes.")
    folder = os.path.dirname(saved.path) or "."
    record = _record(folder)
    if record is None or record["class_names"] != saved.note["class_names"]:
        return saved
    return dataclasses.replace(saved, run_dir=folder, record=record)


def _file(path: str) -> Saved:
    if not fs.head(path, 2).startswith(b"PK"):
        raise UsageError(f"{path} is not a .keras model. {KINDS}")
    data = fs.read_bytes(path)
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(io.BytesIO(data)) as archive:
        if file_names.EXPORT in archive.namelist():
            raise UsageError(
                f"{path} is an export, which frames its own pictures. Give the run folder or its "
                "best.keras."
            )
    return Saved(path, data, model_file.note_of(data, path))


def _best_in(folder: str) -> Saved:
    there = [name for name in ("best.keras", "last.keras") if fs.exists(fs.join(folder, name))]
    for name in there:
        data = fs.read_bytes(path := fs.join(folder, name))
        if (note := model_file.note_of(data, path)) is None:
            continue
        if name == "last.keras":
            log.warn(f"best.keras in {folder} is missing or damaged, so last.keras is used.")
        elif _record(folder) and not fs.exists(fs.join(folder, "results.json")):
            log.info(
                f"The run in {folder} has not finished. This is its best model so far, from "
                f"epoch {note['metrics']['epoch']}."
            )
        return Saved(path, data, note)
    if there:
        return _file(fs.join(folder, there[0]))
    if _record(folder):
        raise UsageError(f"The run in {folder} has no model yet. It saves one after each epoch.")
    inner = (fs.join(folder, name) for name in fs.entries(folder)[0][:100])
    runs = [path for path in inner if fs.exists(fs.join(path, "best.keras"))]
    hint = f"Did you mean {' or '.join(runs[-3:])}?" if runs else KINDS
    raise UsageError(f"{folder} is not a run folder: it has no best.keras. {hint}")


def _record(folder: str) -> dict[str, Any] | None:
    path = fs.join(folder, "config.json")
    try:
        record = fs.read_json(path) if fs.exists(path) else None
    except UsageError:
        return None
    if not isinstance(record, dict) or not isinstance(record.get("format_version"), int):
        return None
    require_version(record["format_version"], file_names.RECORD_VERSION, path)
    return record if {"settings", "class_names", "data"} <= record.keys() else None


def model_of(saved: Saved, keep: str | None = None) -> keras.Model:
    """Loads the model to compute in float32, unless its mixed precision is the policy `keep`."""
    try:
        data = _in_float32(saved.data, [name for name in _MIXED if name != keep])
        return model_file.load(data)
    except (zipfile.BadZipFile, KeyError):
        raise UsageError(f"{saved.path} is damaged, or not a .keras model. {KINDS}") from None
    except (ValueError, TypeError, OSError, ImportError, NotImplementedError) as error:
        root: BaseException = error
        while root.__cause__ or root.__context__:
            root = root.__cause__ or root.__context__ or root
        cause = " ".join(str(root).split()).split(". ")[0][:200].rstrip(".")
        raise UsageError(
            f"Keras cannot load {saved.path}: {cause}. If it has layers or code of your own, load "
            "it in Python and give the model itself."
        ) from None


def _in_float32(data: bytes, policies: list[str]) -> bytes:
    """Rewrites the layers' policies. Under a mixed one, the weights are float32 already."""
    with zipfile.ZipFile(io.BytesIO(data)) as old:
        stored = config = old.read(KERAS_CONFIG)
    for policy in policies:
        config = config.replace(json.dumps(policy).encode(), b'"float32"')
    return data if config == stored else model_file.with_member(data, KERAS_CONFIG, config)


def mixed_policy(model: keras.Model) -> str | None:
    """Returns the mixed-precision policy under which any of a model's layers computes."""
    for layer in model.layers:
        inner = mixed_policy(layer) if isinstance(layer, keras.Model) else None
        if (name := inner or layer.dtype_policy.name) in _MIXED:
            return name
    return None
