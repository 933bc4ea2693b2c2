"""Times a JAX run from the start of Python to the end of its first step.

It starts the same run with the compilation cache off, empty and filled, and splits each time by
JAX's own clocks.

python benchmarks/first_step.py [--model_name ResNet50V2] [--data PATH]
"""

import argparse
import collections
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

_EVENTS = {
    "/jax/core/compile/jaxpr_trace_duration": "Tracing",
    "/jax/core/compile/jaxpr_to_mlir_module_duration": "Lowering",
    "/jax/core/compile/backend_compile_duration": "Compiling or loading",
}
_COLUMNS = ("Total", "Imports", *_EVENTS.values(), "The rest", "Programs")


def _start_run(settings: dict[str, Any], started: float) -> None:
    """Prints the seconds that each stage took, and ends the process after the first step."""
    import gc

    from contenders.ours import set_up_as_command

    import kcv_train

    gc.set_threshold(100_000)  # As the command does.
    set_up_as_command("jax")
    import jax
    import keras

    seconds = collections.defaultdict(float, Imports=time.time() - started)
    spans: list[tuple[float, float, str]] = []

    def record(event: str, start: float, end: float, **_: Any) -> None:
        if event in _EVENTS:
            while spans and spans[-1][0] >= start:  # Spans inside this one ended before it.
                spans.pop()
            spans.append((start, end, _EVENTS[event]))
            seconds["Programs"] += event.endswith("backend_compile_duration")

    class Stop(keras.callbacks.Callback):
        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            float(logs["loss"])  # Waits for the device.
            total = time.time() - started
            for start, end, stage in spans:
                seconds[stage] += end - start
            known = sum(seconds[stage] for stage in ("Imports", *_EVENTS.values()))
            print(json.dumps({**seconds, "Total": total, "The rest": total - known}), flush=True)
            os._exit(0)

    jax.monitoring.register_event_time_span_listener(record)
    kcv_train.train(**settings, backend="jax", callbacks=[Stop()])


def measure(settings: dict[str, Any], cache: str) -> dict[str, float]:
    """Starts a new run in a process of its own, with `cache` as the project's cache folder."""
    environ = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    with tempfile.TemporaryDirectory() as run_dir:
        job = json.dumps([{**settings, "run_dir": run_dir}, time.time()])
        done = subprocess.run(
            [sys.executable, __file__, "--child", job],
            env={**environ, "KCV_TRAIN_CACHE": cache},
            capture_output=True,
            text=True,
        )
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", help="Generated images if not given.")
    parser.add_argument("--model_name", default="ResNet50V2")
    parser.add_argument("--image_size", type=int, default=64)
    parser.add_argument("--batch_size", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    settings = vars(parser.parse_args())
    if child := settings.pop("child"):
        return _start_run(*json.loads(child))
    rounds, starts = settings.pop("rounds"), collections.defaultdict(list)
    with tempfile.TemporaryDirectory() as work:
        if not settings["data"]:
            from kcv_train.data import demo

            settings["data"] = f"{work}/data"
            demo.write_demo_records(settings["data"], train=640, validation=64)
        for number in range(rounds):
            # "Off" comes second, so that it finds the scan of the data cached, as "warm" does.
            for name, on in (("Cold", True), ("Off", False), ("Warm", True)):
                cache = f"{work}/cache{number}"
                starts[name].append(measure({**settings, "compilation_cache": on}, cache))
                print(f"{name}: {starts[name][-1]['Total']:.1f} s", file=sys.stderr)
    medians = {
        name: {column: statistics.median(run[column] for run in runs) for column in _COLUMNS}
        for name, runs in starts.items()
    }
    print(f"| Cache | {' | '.join(_COLUMNS)} | Ratio to off |\n{'|---' * (len(_COLUMNS) + 2)}|")
    for name in ("Off", "Cold", "Warm"):
        cells = " | ".join(f"{value:.3g}" for value in medians[name].values())
        print(f"| {name} | {cells} | {medians[name]['Total'] / medians['Off']['Total']:.2f} |")


if __name__ == "__main__":
    main()
