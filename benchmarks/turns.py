"""Times contenders in turns, so that a change in the machine's speed falls on all of them alike.

Each is a process of its own, warmed up once and suspended, with its workers, between its turns.
"""

import concurrent.futures
import contextlib
import dataclasses
import importlib
import json
import os
import pathlib
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class Entry:
    """A contender: a function in `contenders/`, which calls `tick` after each batch, without end.

    Attributes:
        cores: How many of the machine's cores it may use, if not all.
    """

    function: str
    arguments: dict[str, Any]
    python: str = sys.executable
    cores: int | None = None


class Stopwatch:
    """Answers each line of input, a number of seconds, with images/s over at least that long.

    Args:
        group: Batches that arrive at about the same time, and so are timed together.
    """

    def __init__(self, group: int) -> None:
        self._answers = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)
        self._group, self._seconds = group, float(sys.stdin.readline())
        self._batches = self._images = 0
        self._start = 0.0

    def tick(self, images: int) -> None:
        self._batches, self._images = self._batches + 1, self._images + images
        now = time.perf_counter()
        if self._batches == self._group:  # A turn's first group may have been waiting already.
            self._images, self._start = 0, now
        elif self._batches % self._group == 0 and now - self._start >= self._seconds:
            print(self._images / (now - self._start), file=self._answers)
            self._batches, self._seconds = 0, float(sys.stdin.readline())


class _Process:
    def __init__(self, entry: Entry) -> None:
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            [entry.python, __file__, json.dumps(dataclasses.asdict(entry))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            start_new_session=True,
        )

    def measure(self, seconds: float) -> float:
        assert self._process.stdin and self._process.stdout
        os.killpg(self._process.pid, signal.SIGCONT)
        print(seconds, file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            self._log.seek(0)
            sys.exit(f"{self._log.read()[-2000:]}\nThis contender failed: {self._process.args!r}")
        os.killpg(self._process.pid, signal.SIGSTOP)
        return float(answer)

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._log.close()


def race(entries: Mapping[str, Entry], rounds: int, seconds: float) -> dict[str, float]:
    """Prints a table of each contender's images/s, and returns the medians."""
    speeds: dict[str, list[float]] = {name: [] for name in entries}
    with contextlib.ExitStack() as stack:
        processes = {
            name: stack.enter_context(contextlib.closing(_Process(entry)))
            for name, entry in entries.items()
        }
        with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(lambda process: process.measure(0.1), processes.values()))
        for _ in range(rounds):
            for name, process in processes.items():
                speeds[name].append(process.measure(seconds))
                print(f"{name}: {speeds[name][-1]:.1f} images/s", file=sys.stderr)
    medians = {name: statistics.median(values) for name, values in speeds.items()}
    print("\n| Contender | Median images/s | Range |\n|---|---|---|")
    for name, values in speeds.items():
        print(f"| {name} | {medians[name]:.4g} | {min(values):.4g}-{max(values):.4g} |", flush=True)
    return medians


def compare(medians: Mapping[str, float], ratios: list[tuple[str, tuple[str, ...]]]) -> None:
    """Prints each contender's ratio to the fastest of its rivals that ran."""
    print("\n| Contender | Against | Ratio |\n|---|---|---|")
    for name, rivals in ratios:
        present = [rival for rival in medians if rival in rivals]
        if name in medians and present:
            best = max(present, key=medians.__getitem__)
            print(f"| {name} | {best} | {medians[name] / medians[best]:.2f} |", flush=True)


def _serve(entry: Entry) -> None:
    cores = sorted(os.sched_getaffinity(0))[: entry.cores]
    os.sched_setaffinity(0, cores)
    module, _, function = entry.function.partition(".")
    watch = Stopwatch(1 if "model_name" in entry.arguments else len(cores))
    arguments = {**entry.arguments, "data": pathlib.Path(entry.arguments["data"])}
    getattr(importlib.import_module(f"contenders.{module}"), function)(watch.tick, **arguments)


if __name__ == "__main__":
    _serve(Entry(**json.loads(sys.argv[1])))
