"""Makes `v1/` with release 0.1.0. Nothing in that folder is ever made again with later code.

git worktree add ../release 27e1fc1
PYTHONPATH=../release python tests/release/make_fixtures.py
"""

import contextlib
import hashlib
import json
import os
import pathlib
import shutil
import tempfile

import numpy as np
import programs
from PIL import Image

import kcv_train
from kcv_train import config, recipe
from kcv_train.cli import main

TARGET = pathlib.Path(__file__).resolve().with_name("v1")
COLOURS = {"blue": (40, 60, 220), "green": (40, 200, 60), "red": (220, 40, 40)}
EXPORTS = {"keras": "model.keras", "onnx": "model.onnx", "litert": "model.tflite"}


def write_photos():
    rng, rows = np.random.default_rng(0), ["file_name,label"]
    for name, colour in COLOURS.items():
        os.makedirs(f"photos/{name}")
        for number in range(18):
            patches = np.clip(rng.normal(colour, 70, (3, 3, 3)), 0, 255).astype(np.uint8)
            path = f"photos/{name}/{number}.{'png' if number % 2 else 'jpg'}"
            Image.fromarray(patches).resize((20 + number % 5, 22)).save(path)
            rows.append(f"{path},{name}")
    pathlib.Path("photos.csv").write_text("\n".join(rows) + "\n")


def write_runs():
    """Returns what the release computed from each."""
    run = programs.finished()
    evaluation = kcv_train.evaluate("finished")
    for kind, name in {**EXPORTS, "saved_model": "served"}.items():
        exported = kcv_train.export("finished", kind, f"exports/{name}")
    shutil.copytree("finished", "scratch/longer")
    longer = programs.finished(epochs=3, run_dir="scratch/longer")

    with contextlib.suppress(KeyboardInterrupt):
        programs.stopped(programs.StepCounter(stop_after=9))
    counter = programs.StepCounter()
    uninterrupted = programs.stopped(counter, run_dir="scratch/uninterrupted")

    assert main.run(["pack", "photos", "--output", "pack", "--shards", "2"]) == 0
    shutil.copy(f"{programs.transformer().dir}/best.keras", "vit.keras")
    task = programs.multi_loss()
    shutil.copytree("multi_loss", "scratch/more_steps")
    prediction = kcv_train.predict("finished", "photos/blue/0.jpg")[0]
    search = kcv_train.find_learning_rate(
        data="photos", model_name="SmallNet", run_dir="scratch/search", **programs.SMALL
    )
    return {
        "finished": {
            "history": run.history,
            "evaluation": evaluation.json(),
            "probabilities": programs.probabilities("finished"),
            "weights after a third epoch": programs.weights_of(longer),
            "export": sorted(exported),
        },
        "stopped": {
            "steps": counter.steps,
            "history": uninterrupted.history,
            "weights": programs.weights_of(uninterrupted),
        },
        "multi_loss": {
            "weights": programs.weights_of(task),
            "weights after 14 steps": programs.weights_of(
                programs.multi_loss(steps=14, run_dir="scratch/more_steps")
            ),
        },
        "vit": {"probabilities": programs.probabilities("vit.keras")},
        "attributes": {
            name: programs.attributes(result)
            for name, result in dict(
                run=run,
                evaluation=evaluation,
                prediction=prediction,
                guess=prediction.top[0],
                learning_rate_search=search,
            ).items()
        },
    }


def flags():
    """Returns each command's flags, and whether each is a switch."""
    commands = {name: main.command(name) for name in main.COMMANDS}
    for name in recipe.names():
        commands[f"train --recipe {name}"] = main.command("train", recipe.find(name))
    return {
        name: {
            kind: " ".join(k for k, flag in command.flags.items() if flag.boolean == is_switch)
            for kind, is_switch in (("switches", True), ("values", False))
        }
        for name, command in commands.items()
    }


def variable_layouts():
    """Checkpoints hold a model's variables by position, so each order of shapes must last."""
    from kcv_train import models

    digests = {}
    for name in ("ResNet18", "ResNet50_v1b", "ViT_Ti16", "DINOv2_S14", "yolov5n-cls"):
        shapes = [tuple(each.shape) for each in models.build(name, 3, (32, 32), {}).variables]
        digests[name] = hashlib.sha256(repr(shapes).encode()).hexdigest()[:16]
    return digests


def make():
    assert (pathlib.Path(kcv_train.__file__).parent / "config.py").exists(), "Use the release."
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_photos()
        expected = write_runs() | {"variable layouts": variable_layouts()}
        interface = {
            "signatures": programs.signatures(),
            "flags": flags(),
            "choices": {
                name: field.metadata["kind"].options
                for name, field in config.SETTINGS.items()
                if hasattr(field.metadata["kind"], "options")
            },
        }
        for name, content in (("expected", expected), ("interface", interface)):
            lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
            pathlib.Path(f"{name}.json").write_text("{" + ",\n".join(lines) + "}\n")
        left_out = shutil.ignore_patterns("scratch", "vit", "tensorboard", ".kcv-lock")
        shutil.copytree(".", TARGET, ignore=left_out)


if __name__ == "__main__":
    make()
