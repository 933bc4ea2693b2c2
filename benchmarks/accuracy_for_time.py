"""Measures what two savings cost in accuracy: progressive sizes, and the shortcuts in resampling.

    python benchmarks/accuracy_for_time.py TRAIN_DATA VALIDATION_DATA

ResNet-18 trains from scratch in each way, seed by seed, and is scored after its last epoch. Fewer
epochs at one size are the plain way to save the same time, which progressive sizes have to beat.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from typing import Any, NamedTuple

import kcv_train
from kcv_train.training import backend

_RECIPE: dict[str, Any] = dict(
    model_name="ResNet18", batch_size=32, initial_learning_rate=0.004, crop_area=(0.5, 1),
    cutmix_alpha=0, randaugment_rounds=0, precision="float32", report=False,
)  # fmt: skip


class Result(NamedTuple):
    top1: float  # In percent.
    loss: float
    seconds: float  # From the call to its return.


def run(settings: dict[str, Any]) -> Result:
    start, backend.owns_process = time.perf_counter(), True
    backend.settle(kcv_train.Config(), training=True)
    if settings.get("antialias"):
        from kcv_train.data.views import TrainingView

        TrainingView.headroom = 10_000  # Every JPEG is decoded at its full size.
    with tempfile.TemporaryDirectory() as folder:
        history = kcv_train.train(**_RECIPE, **settings, run_dir=folder).history
    seconds = time.perf_counter() - start
    return Result(100 * history["val_accuracy"][-1], history["val_loss"][-1], seconds)


def print_table(results: dict[str, list[Result]]) -> None:
    print("| Way | Top-1 by seed | Mean | Mean loss | Median seconds |\n|---|---|---|---|---|")
    for way, runs in results.items():
        scores, losses, seconds = zip(*runs, strict=True)
        each = ", ".join(f"{score:.1f}" for score in scores)
        means = f"{statistics.fmean(scores):.1f} | {statistics.fmean(losses):.3f}"
        print(f"| {way} | {each} | {means} | {statistics.median(seconds):.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data")
    parser.add_argument("validation_data")
    parser.add_argument("--image_size", type=int, default=160)
    parser.add_argument("--progressive_sizes", type=int, nargs="+", default=[96, 128])
    parser.add_argument("--epochs", type=int, default=9)
    parser.add_argument("--fewer_epochs", type=int, default=7)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    settings = vars(parser.parse_args())
    ways = {
        "One size": {},
        "Progressive": {"progressive_sizes": tuple(settings.pop("progressive_sizes"))},
        "One size, fewer epochs": {"epochs": settings.pop("fewer_epochs")},
        "One size, no shortcuts": {"antialias": True},
    }
    results: dict[str, list[Result]] = {way: [] for way in ways}
    for seed in settings.pop("seeds"):
        for way, changes in ways.items():
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                results[way].append(pool.apply(run, ({**settings, **changes, "seed": seed},)))
            print(f"{way}, seed {seed}: {results[way][-1]}", flush=True)
    print_table(results)


if __name__ == "__main__":
    main()
