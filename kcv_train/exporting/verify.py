"""The steps of an export: sample images, run `predict`, convert, compare, and move into place."""

import pathlib
import tempfile
from typing import Any

import numpy as np

from kcv_train.errors import NOT_FINITE, RunError, UsageError
from kcv_train.exporting import agreement, conversion, destination, samples
from kcv_train.exporting.formats import catalog
from kcv_train.inference import metrics, prediction
from kcv_train.inference.classifier import Classifier
from kcv_train.inference.outputs import Predictions
from kcv_train.utils import log
from kcv_train.utils.text import plural

_CALIBRATION_IMAGES = 100
_FIXES = {
    "float32": "another --format",
    "float16": "--precision float32",
    "int8": "--precision int8_dynamic, which suits transformers better",
    "int8_dynamic": "--precision float32 or, for litert, float16",
}


def export(
    classifier: Classifier,
    format: str,
    precision: str,
    fixed_input: bool,
    target: str,
    data: Any,
    count: int,
) -> dict[str, Any]:
    """Works in a temporary folder, so that only an export that agrees reaches the target."""
    metadata = {name: getattr(classifier, name) for name in ("class_names", "multi_label")}
    metadata |= {**classifier.preprocessing, "temperature": float(classifier.temperature)}
    metadata["fixed_input"] = fixed_input
    with tempfile.TemporaryDirectory() as name:
        folder = pathlib.Path(name)
        check = samples.take(classifier, "validation", data, count, folder)
        _warn_about_sample(check, precision)
        calibration = []
        if precision == "int8":
            calibration = samples.take(classifier, "train", data, _CALIBRATION_IMAGES, folder).paths
        expected = _predicted(classifier, check)
        staged = folder / f"model{catalog.SUFFIXES[format]}"
        job = conversion.Job(format, str(staged), metadata, precision, check.paths, calibration)
        trial, found = _attempt(job, classifier, expected)
        if not found.passes:
            raise _disagreement(job, found, target)
        size = destination.size_of(staged)
        destination.place(staged, target)
    return {
        "path": target,
        "format": format,
        "precision": job.precision,
        "fixed_input": fixed_input,
        "bytes": size,
        "runtime": catalog.RUNTIMES[format],
        "examples": len(check.paths),
        "real_images": check.real,
        "multi_label": classifier.multi_label,
        "agreement": found.same,
        "agreement_with_ties": found.close,
        "mean_difference": found.mean_difference,
        "max_difference": found.max_difference,
        "accuracy": _accuracy(classifier, check, expected, np.array(trial.probabilities)),
        "calibration_examples": len(job.calibration),
        "calibration_overlap": len(set(job.calibration) & set(check.paths)),
        "latency_ms": trial.latency_ms,
        "latency_size": list(trial.latency_size),
    }


def _warn_about_sample(check: samples.Sample, precision: str) -> None:
    if not check.real and precision.startswith("int8"):
        raise UsageError(f"--precision {precision} needs real images. {check.reason}")
    if not check.real:
        log.warn(f"The export is checked on generated images only. {check.reason}")
    elif check.labels is None:
        log.warn(f"Accuracy is not measured. {check.reason}")


def _predicted(classifier: Classifier, check: samples.Sample) -> np.ndarray:
    log.info(f"Running predict on {plural(len(check.paths), 'image')}.")
    logits = np.array([row for _, row in prediction.logits_of_files(classifier, check.paths)])
    if not np.isfinite(logits).all():
        raise RunError(NOT_FINITE)
    return classifier.probabilities(logits)


def _attempt(
    job: conversion.Job, classifier: Classifier, expected: np.ndarray
) -> tuple[conversion.Trial, agreement.Agreement]:
    runtime = catalog.RUNTIMES[job.format]
    log.info(f"Converting to {job.format} in {job.precision}, then checking it in {runtime}.")
    trial = conversion.perform(job, classifier.model)
    limits = agreement.INT8 if job.precision.startswith("int8") else agreement.FLOAT
    actual = np.array(trial.probabilities)
    return trial, agreement.compare(expected, actual, classifier.multi_label, limits)


def _disagreement(job: conversion.Job, found: agreement.Agreement, target: str) -> RunError:
    return RunError(
        f"The export disagrees with predict, so {target} was not written. Its answer is the same "
        f"for {found.same:.1%} of {plural(len(job.check), 'image')}, and its probabilities are "
        f"{found.mean_difference:.2g} apart on average. "
        f"Try {_FIXES[job.precision]}."
    )


def _accuracy(
    classifier: Classifier, check: samples.Sample, expected: np.ndarray, actual: np.ndarray
) -> dict[str, Any] | None:
    """Both metrics depend only on ranks, so probabilities can replace logits."""
    if (labels := check.labels) is None:
        return None
    names, multi_label = classifier.class_names, classifier.multi_label
    measure, records = "map" if multi_label else "top1", np.arange(len(labels))
    before, after = (
        metrics.measure(Predictions(scores, labels, records, names, multi_label))[measure]
        for scores in (expected, actual)
    )
    return {"measure": measure, "predict": before, "export": after, "cost": before - after}
