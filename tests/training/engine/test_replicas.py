"""One global batch gives one run, on logical CPUs (Mirrored) and virtual devices (DataParallel)."""

import json
import os
import pathlib
import subprocess
import sys

import pytest
import tiny_train
from support import CHECKOUT

NO_DROPOUT, PLAIN = {"dropout": 0}, {"dropout": 0, "batch_norm": False}
CLIP, SUM = {"clip_norm": 0.05}, {"gradient_accumulation_steps": 2}
EMA = {"ema_decay": 0.9}  # These cases also re-estimate BatchNorm statistics.
F16, BF16 = {"precision": "mixed_float16"}, {"precision": "mixed_bfloat16"}
SYNC = {"sync_batch_norm": True, "model_kwargs": NO_DROPOUT}
DEVICE = {"augment_on": "device", "auto_batch_size": True}
CASES = {
    "tensorflow": [
        {**SYNC, **CLIP, **EMA, **DEVICE},
        {**SYNC, **BF16, **SUM, "counts": [2]},
        {"use_xla": True, "model_kwargs": PLAIN, **CLIP, **SUM, **DEVICE, "counts": [4]},
        {"use_xla": True, "model_kwargs": PLAIN, **F16, "overflow": True, "counts": [2]},
    ],
    "jax": [
        {**CLIP, **SUM, **EMA, **DEVICE},
        {**BF16, "counts": [4]},
        {**F16, "model_kwargs": PLAIN, "overflow": True, "counts": [2]},
    ],
}
#: Limits on the difference in weights, as a share of how far they moved, and in any loss.
ROUNDING = {"float32": (1e-4, 1e-5), "mixed_float16": (5e-3, 1e-3), "mixed_bfloat16": (4e-2, 1e-2)}


@pytest.mark.parametrize("backend", CASES)
def test_1_2_and_4_devices_give_the_same_losses_and_weights(backend):
    program = pathlib.Path(__file__).with_name("replica_runs.py")
    tiny = os.pathsep.join([str(CHECKOUT / "benchmarks"), str(CHECKOUT / "tests")])
    done = subprocess.run(
        [sys.executable, program, json.dumps(CASES[backend])],
        env={**os.environ, "KERAS_BACKEND": backend, "PYTHONPATH": tiny},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    for case, results in zip(CASES[backend], json.loads(done.stdout), strict=True):
        weights, losses = ROUNDING[case.get("precision", "float32")]
        assert [result["devices"] for result in results] == case.get("counts", [2, 4])
        for result in results:
            assert result["weights"] < weights and result["losses"] < losses, (case, result)
            assert result["copies_agree"], case
            # One replica overflows once an epoch: all skip that step, and the scale halves.
            skipped = 2 if case.get("overflow") else 0
            assert (result["skipped"], result["scale"]) == (skipped, 2 ** (15 - skipped)), case
            if backend == "tensorflow":
                assert result["compiled_calls"] == result["devices"] * case.get("use_xla", 0), case


def test_a_checkpoint_moves_to_more_devices_and_keeps_its_batch_and_rate(train, records):
    same = dict(
        learning_rate_schedule="ReduceOnPlateau", model_kwargs=NO_DROPOUT, batch_norm_batches=2
    )
    whole = train(**same, epochs=2, run_dir="whole")
    train(**same, epochs=1, run_dir="moved")
    flags = (
        f"train --data={records} --model_name=Tiny --model_kwargs={{'dropout':0}} --image_size=16 "
        "--batch_size=8 --epochs=2 --precision=float32 --randaugment_rounds=0 --run_dir=moved "
        "--learning_rate_schedule=ReduceOnPlateau --virtual_devices=4 --sync_batch_norm "
        "--initial_learning_rate=0.02 --batch_norm_batches=2 --noreport"
    )
    command = [sys.executable, tiny_train.__file__, *flags.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Mirrored over 4 CPU devices" in done.stderr
    assert "keeps its global batch of 8 and its learning rate of 0.02" in done.stderr
    moved = train(**same, epochs=2, run_dir="moved")
    for name in ("loss", "val_loss", "val_accuracy", "learning_rate"):
        assert moved.history[name] == pytest.approx(whole.history[name], rel=1e-4)
