"""Measures how the time and memory of `check` grow with the number of images.

Run: python benchmarks/check_scaling.py [--images 10000 100000]

The data is class folders of generated 64-pixel JPEGs. One validation image in ten is a smaller copy
of a training image, and one training image in twenty is the same blank file. Each size is measured
in a process of its own.
"""

import argparse
import concurrent.futures
import multiprocessing
import os
import pathlib
import tempfile
import threading
import time

import numpy as np
import psutil
from PIL import Image

CLASSES = 10
SIDE = 64
BLOCK = 100


def write_block(root: pathlib.Path, block: int) -> None:
    """Writes 90 training and 10 validation images of one class. One of the latter is a leak."""
    rng = np.random.default_rng(block)
    images = [
        Image.fromarray(patches).resize((SIDE, SIDE), Image.Resampling.BICUBIC)
        for patches in rng.integers(0, 256, (BLOCK, 6, 6, 3), dtype=np.uint8)
    ]
    images[1:90:20] = [Image.new("RGB", (SIDE, SIDE))] * 5
    images[-1] = images[0].resize((SIDE * 3 // 4, SIDE * 3 // 4))
    for number, image in enumerate(images):
        folder = root / ("train" if number < 90 else "validation") / f"class{block % CLASSES}"
        folder.mkdir(parents=True, exist_ok=True)
        image.save(folder / f"{block}_{number}.jpg", quality=85)


def measure(root: str) -> tuple[float, float, int]:
    """Returns the seconds, the peak megabytes above those of the imports, and the leaks found."""
    from kcv_train.config import Config
    from kcv_train.data.check.checker import check

    process, finished = psutil.Process(), threading.Event()
    memory = [process.memory_info().rss]

    def watch() -> None:
        while not finished.wait(0.02):
            memory.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    findings = check(Config(data=root))
    seconds = time.perf_counter() - start
    finished.set()
    return seconds, (max(memory) - memory[0]) / 1e6, len(findings.leaks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="+", default=[10_000, 100_000])
    sizes = sorted(parser.parse_args().images)
    spawn, written = multiprocessing.get_context("spawn"), 0
    print(f"{os.cpu_count()} cores\n")
    print("| Images | Seconds | Images/s | Peak memory, MB | Leaks planted | Leaks reported |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as root:
        for blocks in (size // BLOCK for size in sizes):
            with concurrent.futures.ProcessPoolExecutor(mp_context=spawn) as pool:
                new = range(written, blocks)
                list(pool.map(write_block, [pathlib.Path(root)] * len(new), new))
            with concurrent.futures.ProcessPoolExecutor(1, spawn) as pool:
                seconds, megabytes, leaks = pool.submit(measure, root).result()
            written, images = blocks, blocks * BLOCK
            cells = (images, seconds, images / seconds, megabytes, blocks, leaks)
            print("| {:,} | {:.1f} | {:,.0f} | {:.0f} | {:,} | {:,} |".format(*cells), flush=True)


if __name__ == "__main__":
    main()
