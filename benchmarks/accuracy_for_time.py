"""Measures what two savings cost in accuracy: progressive sizes, and the shortcuts in resampling.

    python benchmarks/accuracy_for_time.py flowers DATA/flowers
    python benchmarks/accuracy_for_time.py fashion /usr/share/datasets/fashion-mnist

A net trains from scratch in each way, seed by seed, and is scored after its last epoch. Fewer
epochs at one size are the plain way to save the same time, which progressive sizes have to beat.
"""

import argparse
import multiprocessing
import pathlib
import statistics
import tempfile
import time
from typing import Any, NamedTuple

import flowers as flower_photos
from contenders.ours import set_up_as_command

import kcv_train

Ways = dict[str, dict[str, Any]]


class Result(NamedTuple):
    top1: float  # In percent.
    loss: float
    seconds: float  # From the call to its return.


def flowers(data: pathlib.Path, work: pathlib.Path) -> Ways:
    usual = dict(
        data=flower_photos.as_folders(data, work), model_name="ResNet18", image_size=160, epochs=9,
        batch_size=32, initial_learning_rate=0.004, crop_area=(0.5, 1), cutmix_alpha=0,
        randaugment_rounds=0,
    )  # fmt: skip
    return _ways(usual, (96, 128), 7) | {"One size, no shortcuts": usual | {"antialias": True}}


def fashion(data: pathlib.Path, work: pathlib.Path) -> Ways:
    return _ways(dict(recipe="fashion_mnist", data=data, model=pooled_net, epochs=8), (20,), 6)


def _ways(usual: dict[str, Any], sizes: tuple[int, ...], fewer_epochs: int) -> Ways:
    return {
        "One size": usual,
        "Progressive": usual | {"progressive_sizes": sizes},
        "One size, fewer epochs": usual | {"epochs": fewer_epochs},
    }


def pooled_net(shape: tuple[int, int, int], classes: int) -> Any:
    """SmallNet, but averaging its last feature map, so that it takes any size."""
    import keras

    from kcv_train.models import registry

    small = registry.build("SmallNet", classes, shape[:2], {})
    pooled = keras.layers.GlobalAveragePooling2D()(small.get_layer("features").input)
    return keras.Model(small.input, keras.layers.Dense(classes)(pooled))


def run(settings: dict[str, Any]) -> Result:
    start = time.perf_counter()
    set_up_as_command()
    if settings.get("antialias"):
        from kcv_train.data.images.views import TrainingView

        TrainingView.headroom = 10_000  # Every JPEG is decoded at its full size.
    with tempfile.TemporaryDirectory() as folder:
        done = kcv_train.train(**settings, precision="float32", report=False, run_dir=folder)
    seconds = time.perf_counter() - start
    return Result(100 * done.history["val_accuracy"][-1], done.history["val_loss"][-1], seconds)


def print_table(results: dict[str, list[Result]]) -> None:
    print("| Way | Top-1 by seed | Mean | Mean loss | Median seconds |\n|---|---|---|---|---|")
    for way, runs in results.items():
        scores, losses, seconds = zip(*runs, strict=True)
        each = ", ".join(f"{score:.2f}" for score in scores)
        means = f"{statistics.fmean(scores):.2f} | {statistics.fmean(losses):.3f}"
        print(f"| {way} | {each} | {means} | {statistics.median(seconds):.0f} |")


def main() -> None:
    cases = {case.__name__: case for case in (flowers, fashion)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("case", choices=cases)
    parser.add_argument("data", type=pathlib.Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        ways = cases[options.case](options.data, pathlib.Path(work))
        results: dict[str, list[Result]] = {way: [] for way in ways}
        for seed in options.seeds:
            for way, settings in ways.items():
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    results[way].append(pool.apply(run, (settings | {"seed": seed},)))
                print(f"{way}, seed {seed}: {results[way][-1]}", flush=True)
    print_table(results)


if __name__ == "__main__":
    main()
