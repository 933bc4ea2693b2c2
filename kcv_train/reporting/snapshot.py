"""A run as its folder tells it, at any stage."""

import contextlib
import csv
import dataclasses
import io
import math
import os
import posixpath
from typing import Any

from kcv_train.errors import UsageError
from kcv_train.paths import is_remote, join
from kcv_train.reporting import files, report_data
from kcv_train.reporting.report_data import Evidence
from kcv_train.runs.file_names import RECORD_VERSION, RESULTS_VERSION

Row = dict[str, float]


@dataclasses.dataclass(frozen=True)
class StoredRun:
    """What could be read, at one moment.

    Attributes:
        record, results: `config.json` and, once the run has finished, `results.json`.
        rows: The finite numbers in `metrics.csv`.
        start, validation: The stored evidence, if there is any and it is not out of date.
        unscored: Why `validation` is missing.
    """

    dir: str
    record: dict[str, Any]
    rows: list[Row]
    results: dict[str, Any] | None
    start: Evidence | None
    validation: Evidence | None
    unscored: str = "`kcv-train report` scores the best model and adds them."

    @property
    def parts(self) -> list[str]:
        """The names along the folder's path."""
        path = self.dir if is_remote(self.dir) else os.path.abspath(self.dir)
        return posixpath.normpath(path.replace(os.sep, "/")).split("/")

    @property
    def settings(self) -> dict[str, Any]:
        """With those that describe a multi-loss task."""
        return {**self.record["settings"], **(self.record.get("task") or {})}

    @property
    def class_names(self) -> list[str]:
        """Empty if the run trains no classifier."""
        return self.record.get("class_names") or []

    @property
    def metric(self) -> str:
        """The column whose validation value chooses a classifier's best epoch."""
        return "map" if self.record.get("multi_label") else "accuracy"

    @property
    def best(self) -> Row | None:
        """A classifier's best epoch so far."""
        if not self.class_names:
            return None
        if self.results and self.results.get("best"):
            return self.results["best"]
        metric = f"val_{self.metric}"
        scored = [row for row in self.rows if metric in row and "val_loss" in row]
        return max(scored, key=lambda row: (row[metric], -row["val_loss"]), default=None)

    @property
    def seconds(self) -> float:
        return sum(row.get("seconds", 0) for row in self.rows)


def read(run_dir: str) -> StoredRun:
    """Takes no lock: a run replaces each of its files whole."""
    record = files.read_json(join(run_dir, "config.json"), RECORD_VERSION)
    if not record or not isinstance(record.get("settings"), dict):
        problem = "has no run's config.json" if files.exists(run_dir) else "does not exist"
        raise UsageError(f"{run_dir} {problem}. Give a run folder, such as runs/finetune.")
    results = files.read_json(join(run_dir, "results.json"), RESULTS_VERSION)
    table = files.read(join(run_dir, "metrics.csv"))
    validation = report_data.read(run_dir, "validation")
    if validation and validation.get("history") != report_data.digest(table):
        validation = None
    return StoredRun(
        run_dir,
        record,
        _rows(table or b""),
        results,
        report_data.read(run_dir, "start"),
        validation,
    )


def _rows(table: bytes) -> list[Row]:
    rows = []
    for cells in csv.DictReader(io.StringIO(table.decode(errors="replace"))):
        row = {}
        for name, cell in cells.items():
            with contextlib.suppress(TypeError, ValueError):
                if math.isfinite(value := float(cell)):
                    row[name] = value
        if "epoch" in row:
            rows.append(row)
    return rows
