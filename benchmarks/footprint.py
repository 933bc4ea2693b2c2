"""Measures the pipeline's memory at two sizes of data, and how fast the command answers.

python benchmarks/footprint.py JPEG_FOLDER
"""

import argparse
import multiprocessing
import pathlib
import statistics
import subprocess
import sys
import time

import stored_jpegs
from contenders import BATCH_SIZE, ours

_COMMANDS = (["--help"], ["train", "--help"], ["train", "--data", "photos", "--epocs", "3"])


def peak_memory(data: str, images: int) -> float:
    """Returns this process's peak in GB, once it has made an epoch of training batches."""
    for _ in ours.batches(pathlib.Path(data)).take(images // BATCH_SIZE):
        pass
    # Unlike getrusage, this does not count what the parent held.
    status = pathlib.Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e9


def seconds(arguments: list[str]) -> float:
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "kcv_train", *arguments], capture_output=True)
    if done.returncode != (0 if "--help" in arguments else 2):
        sys.exit(done.stderr.decode())
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("images", type=pathlib.Path, help="A folder of JPEGs, at any depth.")
    options = parser.parse_args()
    for arguments in _COMMANDS:
        median = statistics.median(seconds(arguments) for _ in range(7))
        print(f"kcv-train {' '.join(arguments)}: {median:.2f} s", flush=True)
    few = stored_jpegs.find(options.images, 3000)
    for jpegs in (few, few * 10):
        with stored_jpegs.workspace() as work, multiprocessing.get_context("spawn").Pool(1) as pool:
            data = stored_jpegs.as_tfrecords(jpegs, work / "records")
            size = sum(path.stat().st_size for path in jpegs) / 1e9
            peak = pool.apply(peak_memory, (data, len(jpegs)))
            print(f"An epoch of {len(jpegs):,} images ({size:.1f} GB): {peak:.2f} GB at the peak")


if __name__ == "__main__":
    main()
