"""Compares the settings that a run from scratch chooses with the fixed ones of --noauto_settings.

    python benchmarks/from_scratch.py DATA [--only flowers] [--seeds 0 1 2]

CIFAR-10 and Fashion-MNIST are cut to 10,000 training and 2,000 validation images.
"""

import argparse
import io
import logging
import pathlib
import tempfile
import time
from typing import Any

import flowers
import numpy as np
from PIL import Image
from pyarrow import parquet

import kcv_train
from kcv_train.data.sources import idx

_FASHION = pathlib.Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist.
_COUNTS = {"train": 10_000, "validation": 2000}


def cifar10(data: pathlib.Path) -> dict[str, Any]:
    found = {}
    for (split, count), name in zip(_COUNTS.items(), ("train", "test"), strict=True):
        table = parquet.read_table(next((data / "cifar10").glob(f"{name}-*")))
        rows = table.take(np.random.default_rng(0).permutation(len(table))[:count]).to_pylist()
        files = (next(v["bytes"] for v in row.values() if isinstance(v, dict)) for row in rows)
        images = np.stack([np.asarray(Image.open(io.BytesIO(file))) for file in files])
        found[split] = images, np.array([row["label"] for row in rows])
    return found


def fashion_mnist() -> dict[str, Any]:
    return {
        split: (
            idx.read_array(f"{_FASHION}/{name}-images-idx3-ubyte.gz")[:count],
            idx.read_array(f"{_FASHION}/{name}-labels-idx1-ubyte.gz")[:count],
        )
        for (split, count), name in zip(_COUNTS.items(), ("train", "t10k"), strict=True)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=pathlib.Path)
    parser.add_argument("--only", default="")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    args = parser.parse_args()
    logging.getLogger("kcv_train").setLevel("WARNING")
    logging.getLogger("kcv_train.results").setLevel("ERROR")
    with tempfile.TemporaryDirectory() as scratch:
        photos = flowers.as_folders(args.data / "flowers", pathlib.Path(scratch, "flowers"))
        tasks = {
            "flowers": (photos, "ResNet18", 64, 5),
            "fashion-mnist": (fashion_mnist(), "SmallNet", 28, 5),
            "cifar10": (cifar10(args.data), "SmallNet", 32, 5),
        }
        for name in (name for name in tasks if args.only in name):
            given: dict[str, Any] = dict(
                zip(("data", "model_name", "image_size", "epochs"), tasks[name], strict=True)
            )
            for seed in args.seeds:
                for kind in ("fixed", "chosen"):
                    start, folder = time.perf_counter(), f"{scratch}/{name}-{kind}-{seed}"
                    run = kcv_train.train(
                        **given,
                        auto_settings=kind == "chosen",
                        seed=seed,
                        run_dir=folder,
                        report=False,
                    )
                    top1, seconds = run.history["val_accuracy"][-1], time.perf_counter() - start
                    print(f"{name:14} seed {seed} {kind:7}{top1:6.1%} {seconds:4.0f} s", flush=True)


if __name__ == "__main__":
    main()
