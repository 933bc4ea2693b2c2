"""What the flags of YOLOv5's classifier script mean here, and what it did around training."""

import os
import re
import shlex
from collections.abc import Callable
from typing import Any

from kcv_train.config import Config, parsers
from kcv_train.errors import UsageError
from kcv_train.models.weights_index import has_weights
from kcv_train.paths import is_remote
from kcv_train.recipe import Values
from kcv_train.utils import log

DEFAULT_MODEL, PROJECT, NAME = "yolov5s-cls", "runs/train-cls", "exp"
_OPTIMIZERS = parsers.Choice("sgd", "adam", "adamw", "rmsprop", "lamb")
_CACHES = parsers.Choice("ram", "disk", "none")
_WEIGHTS_FILES = (".keras", ".h5", ".hdf5", ".safetensors")


def model(reference: str) -> Values:
    """Takes a model's name, as YOLOv5, torchvision or we spell it, or weights to start from."""
    name = os.path.basename(reference).lower()
    is_run = os.path.isfile(os.path.join(os.path.expanduser(reference), "config.json"))
    if is_run or is_remote(reference) or name.endswith(_WEIGHTS_FILES):
        return {"pretrained": reference}
    if size := re.fullmatch(r"yolov5([nsmlx])(-cls)?(\.pt)?", name):
        return {"model_name": f"yolov5{size[1]}-cls"}
    if name.endswith((".pt", ".pth")):
        raise UsageError(
            f"{reference} is a PyTorch pickle, which cannot be read safely. Give --model a name "
            "from `kcv-train models`, a run folder, a .keras file or hf://owner/name."
        )
    if depth := re.fullmatch(r"resnet(\d+)", name):  # Keras's ResNet50 is not torchvision's.
        return {"model_name": f"ResNet{depth[1]}_v1b"}
    return {"model_name": reference}


def optimizer(value: Any) -> str:
    return _OPTIMIZERS(str(value).lower())


def cache(value: Any) -> str:
    truth = parsers.TRUTH.get(str(value).lower())
    return _CACHES(value) if truth is None else "ram" if truth else "none"


def one_folder(given: Values) -> Values:
    """`run_dir` may only be given with `project` or `name` to pick one of their folders."""
    base = os.path.join(str(given.get("project", PROJECT)), str(given.get("name", NAME)))
    run_dir, series = given.get("run_dir"), given.keys() & {"project", "name", "exist_ok"}
    if run_dir and series and not re.fullmatch(re.escape(base) + r"\d*/?", str(run_dir)):
        raise UsageError(
            f"`run_dir` is {run_dir}, but `project`, `name` and `exist_ok` choose "
            f"{base}. Give it or them."
        )
    return given


def adapt(given: Values, options: Values) -> Values:
    defaults: dict[str, Any] = {"nesterov": given.get("optimizer") == "sgd"}
    name = given.get("model_name", DEFAULT_MODEL)
    if "pretrained" not in given and not has_weights(name):
        log.info(
            f"There are no pretrained weights for {name} here, so it trains from scratch. "
            "Some models have them, such as --model resnet18."
        )
        defaults["pretrained"] = False
    return defaults


def around(config: Config, options: Values, train: Callable[..., Any]) -> Any:
    from kcv_train.integrations.yolov5 import experiment_folders, result_tables
    from kcv_train.runs import checkpoints, run_folder
    from kcv_train.runtime import hosts
    from kcv_train.training import storage

    base = storage.join(options["project"], options["name"])
    choose = (
        experiment_folders.in_place
        if options["exist_ok"]
        else experiment_folders.next_or_unfinished
    )
    run = train(
        config,
        choose_folder=None if config.run_dir else lambda *wanted: choose(base, *wanted),
        show_epoch=result_tables.EpochTable(config.epochs).show,
    )
    if config.dry_run or not hosts.join(None).is_chief:
        return run
    if options["nosave"]:
        checkpoints.prune(run_folder.at(run.dir, config).checkpoints, keep_last=1)
    if options["verbose"]:
        print(f"\n{result_tables.per_class(run.predictions or _score_again(run.dir))}")
    folder = shlex.quote(run.dir)
    print(
        f"\nResults saved to {run.dir}\n"
        f"Predict:   kcv-train predict {folder} IMAGE_OR_FOLDER\n"
        f"Evaluate:  kcv-train evaluate {folder}\n"
        f"Export:    kcv-train export {folder} --format onnx --output model.onnx",
        flush=True,
    )
    return run


def _score_again(run_dir: str) -> Any:
    from kcv_train.inference import classifier, scoring

    saved = classifier.load(run_dir)
    return scoring.score(saved, saved.open_split("validation"))
