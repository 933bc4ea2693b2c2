"""Kills runs with SIGKILL at random moments, and checks that each ends as if it never had been.

    python benchmarks/fault_drill.py --kills 30

Half of the kills come a random time after training has resumed; the others wait for a file that
is being written. The run has dropout, BatchNorm, EMA, accumulation, RandAugment and mixing.
"""

import argparse
import csv
import dataclasses
import io
import pathlib
import random
import subprocess
import sys
import tempfile
import time
import zipfile

import h5py

from kcv_train.utils.fs import PARTIAL

TIMINGS = ("seconds", "images_per_second", "data_wait_seconds")
_TINY_TRAIN = pathlib.Path(__file__).with_name("tiny_train.py")
_FLAGS = (
    "--model_name=Tiny --model_kwargs={'width':2048} --image_size=16 --batch_size=8 "
    "--ema_decay=0.9 --gradient_accumulation_steps=4 --mixup_alpha=0.2 --checkpoint_every_steps=5"
    " --noreport"
)


@dataclasses.dataclass
class Tally:
    runs: int = 0
    identical: int = 0
    kills: int = 0
    during_saves: int = 0


def outcome(run: pathlib.Path) -> dict[str, object]:
    """Returns what must not depend on interruptions: saved weights and metrics, to the bit."""
    result: dict[str, object] = {}
    for name in ("best.keras", "last.keras"):
        with zipfile.ZipFile(run / name) as archive:
            weights = h5py.File(io.BytesIO(archive.read("model.weights.h5")))
        paths: list[str] = []
        weights.visit(paths.append)
        arrays = [weights[path] for path in paths if isinstance(weights[path], h5py.Dataset)]
        result[name] = [array[()].tobytes() for array in arrays]
    with open(run / "metrics.csv") as table:
        rows = csv.DictReader(table)
        result["metrics"] = [{k: v for k, v in row.items() if k not in TIMINGS} for row in rows]
    return result


def _being_written(run: pathlib.Path, since: float) -> bool:
    try:
        files = [*run.glob(f"*{PARTIAL}"), *run.glob(f"checkpoints/*{PARTIAL}")]
        return any(file.stat().st_mtime >= since for file in files)
    except FileNotFoundError:
        return False


def _kill_once(
    command: list[str], run: pathlib.Path, rng: random.Random, in_save: bool, wait: float
) -> str:
    """Returns "finished" if the run ended first, else "save" or "other": where the kill landed."""
    started = time.time()
    before = set(run.glob("checkpoints/*.npz"))
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        while process.poll() is None and set(run.glob("checkpoints/*.npz")) <= before:
            time.sleep(0.01)
        time.sleep(rng.uniform(0, wait))
        while in_save and process.poll() is None and not _being_written(run, started):
            pass
        process.kill()
        errors = process.communicate()[1].decode()
    if process.returncode > 0:
        raise RuntimeError(f"A resumed run failed:\n{errors}")
    if process.returncode == 0:
        return "finished"
    return "save" if _being_written(run, started) else "other"


def drill(backend: str, kills: int, data: str, epochs: int, seed: int = 0) -> Tally:
    rng, tally = random.Random(seed), Tally()
    with tempfile.TemporaryDirectory() as scratch:

        def command(run: pathlib.Path) -> list[str]:
            own = [f"--data={data}", f"--backend={backend}", f"--epochs={epochs}"]
            train = [sys.executable, str(_TINY_TRAIN), "train", f"--run_dir={run}"]
            return [*train, *own, *_FLAGS.split()]

        reference = pathlib.Path(scratch, "uninterrupted")
        subprocess.run(command(reference), check=True, capture_output=True)
        wait = 0.6
        while tally.kills < kills:
            run, landed = pathlib.Path(scratch, f"run-{tally.runs}"), ""
            while tally.kills < kills and landed != "finished":
                # Saves can be too quick to hit, and runs too short for the wait.
                in_save = tally.kills % 2 == 0 and tally.runs <= 2 * tally.kills
                landed = _kill_once(command(run), run, rng, in_save, wait)
                tally.kills += landed != "finished"
                tally.during_saves += landed == "save"
            if landed != "finished":
                subprocess.run(command(run), check=True, capture_output=True)
            tally.runs += 1
            wait /= 1 if tally.kills else 4
            tally.identical += outcome(run) == outcome(reference)
    return tally


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30, help="over both backends")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    from kcv_train.data import demo

    failed = False
    with tempfile.TemporaryDirectory() as data:
        demo.write_demo_records(data, image_size=24, classes=4, train=104, validation=21)
        for backend, kills in (("tensorflow", -(-options.kills // 2)), ("jax", options.kills // 2)):
            tally = drill(backend, kills, data, epochs=14, seed=options.seed)
            print(
                f"{backend}: {tally.kills} kills, {tally.during_saves} of them during a save; "
                f"{tally.identical} of {tally.runs} runs identical to the uninterrupted one",
                flush=True,
            )
            failed |= tally.identical < tally.runs
    sys.exit(failed)


if __name__ == "__main__":
    main()
