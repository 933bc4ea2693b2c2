"""Parquet files as Hugging Face `datasets` writes them, or with a column of plain bytes."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from kcv_train.data.sources.data_format import DataFormat
from kcv_train.data.splits.stored import LABEL_COLUMNS, UNLABELLED, Part, content_key
from kcv_train.data.stores import shard_files, shard_index, shard_stores
from kcv_train.errors import UsageError
from kcv_train.utils import fs

#: Bound on the row groups that are open at once.
_OPEN_BYTES = 256 * 2**20


def is_shard(name: str) -> bool:
    return name.lower().endswith((".parquet", ".pq"))


@contextlib.contextmanager
def _opened(path: str) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        with fs.open_file(path) as file:
            yield pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    except pyarrow.ArrowException as error:
        raise UsageError(f"{path} is cut off, damaged or not a parquet file: {error}") from None


def _class_names(schema: Any) -> dict[str, list[str]]:
    """Returns the class list of each column that Hugging Face's metadata gives one."""
    found = {}
    with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        for name, feature in features.items():
            inner = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if isinstance(inner, dict) and inner.get("names"):
                found[name] = list(map(str, inner["names"]))
    return found


def _columns(schema: Any, path: str) -> dict[str, Any]:
    from pyarrow import types

    def holds_images(kind: Any) -> bool:
        if types.is_struct(kind):
            return kind.get_field_index("bytes") >= 0
        return types.is_binary(kind) or types.is_large_binary(kind)

    classes = _class_names(schema)
    by_name = {name.lower().replace("_", ""): name for name in schema.names}
    images = [field.name for field in schema if holds_images(field.type)]
    labels = [by_name[name] for name in LABEL_COLUMNS if name in by_name] + list(classes)
    if not images or not labels:
        raise UsageError(
            f"{path} has the columns {', '.join(schema.names)}. It needs one of encoded images "
            "and one named `label`."
        )
    image = "image" if "image" in images else images[0]
    label = next((name for name in labels if name in classes), labels[0])
    return {"image": image, "label": label, "names": classes.get(label)}


def _image(cell: Any, path: str) -> bytes:
    """Returns a cell's own bytes or, failing those, the file that it names."""
    if not isinstance(cell, dict):
        return cell or b""
    if cell["bytes"] is None and cell.get("path"):
        with contextlib.suppress(UsageError):
            return fs.read_bytes(os.path.join(os.path.dirname(path), cell["path"]))
    return cell["bytes"] or b""


def _rows(file: Any, columns: list[str], groups: list[int] | None = None) -> Iterator[Any]:
    for batch in file.iter_batches(32, groups, columns, use_threads=False):
        yield from zip(*(batch.column(name).to_pylist() for name in columns), strict=True)


def _scan(path: str) -> shard_index.Scan:
    def record(row: int, cell: Any, label: Any) -> shard_index.Record:
        image, where = _image(cell, path), f"{path}, row {row}"
        shard_index.check_size(len(image), where)
        labels = label if isinstance(label, list) else [UNLABELLED if label is None else label]
        if any(isinstance(value, float) and not value.is_integer() for value in labels):
            raise UsageError(f"{where} has the label {label}. Classes are whole numbers or names.")
        labels = [int(value) if isinstance(value, float | bool) else value for value in labels]
        return shard_index.Record(row, len(image), content_key(image), labels)

    with _opened(path) as file:
        notes = _columns(file.schema_arrow, path)
        notes["groups"] = [file.metadata.row_group(i).num_rows for i in range(file.num_row_groups)]
        rows = _rows(file, [notes["image"], notes["label"]])
        return shard_index.Scan.of((record(row, *cells) for row, cells in enumerate(rows)), notes)


def _images(path: str, group: shard_index.Scan) -> Iterator[bytes]:
    with _opened(path) as file:
        for (cell,) in _rows(file, [group.notes["image"]], [group.notes["group"]]):
            yield _image(cell, path)


class _RowGroups(shard_stores.SequentialStore):
    """Each row group is a shard, so that even a single file is shuffled and split across hosts."""

    def __init__(self, files: list[str], found: list[shard_index.Scan]) -> None:
        paths, groups = [], []
        for path, scan in zip(files, found, strict=True):
            ends = np.cumsum(scan.notes["groups"], dtype=np.int64)
            for number, (end, rows) in enumerate(zip(ends, scan.notes["groups"], strict=True)):
                paths.append(path)
                group = scan.select(slice(end - rows, end))
                groups.append(dataclasses.replace(group, notes=scan.notes | {"group": number}))
        super().__init__(paths, groups, _images)
        largest = max((int(group.lengths.sum()) for group in groups), default=0)
        self.max_open_shards = int(np.clip(_OPEN_BYTES // (largest + 1), 2, 64))

    def describe(self, record: int) -> str:
        shard, place = self.locate(record)
        return f"{self.shards[shard]}, row {self.scans[shard].offsets[place]}"


def read(path: str) -> dict[str, Part]:
    parts = {}
    for name, files in shard_files.find(path, is_shard).items():
        found = shard_index.scan_all(files, _scan, "parquet")
        names = found[0].notes["names"]
        labels = shard_index.labels_of(found, files[0], numbers=bool(names))
        for file, scan in zip(files, found, strict=True):
            if scan.notes["names"] != names:
                raise UsageError(f"{files[0]} and {file} list different classes. Keep one dataset.")
        declared = labels.declare(names) if names and labels.numbered else labels
        parts[name] = _RowGroups(files, found).part(declared)
    return parts


FORMAT = DataFormat(read, is_shard, lambda start: start.startswith(b"PAR1"))
