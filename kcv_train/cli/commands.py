"""The commands: which flags each takes, and the one library call that it makes."""

import dataclasses
import json
from collections.abc import Callable
from typing import Any

from kcv_train import api, fields, request
from kcv_train import recipe as recipes
from kcv_train.cli.flags import Flag, of_recipe, of_setting
from kcv_train.cli.output import write
from kcv_train.config import Config
from kcv_train.errors import UsageError
from kcv_train.recipe import Recipe
from kcv_train.training import backend

_READING = ("validation_data", "data_format", "train_split", "label_base", "class_names")


@dataclasses.dataclass(frozen=True)
class Command:
    """`run` takes the flags that were given, then the other arguments, and returns a status.

    The capitalised words that follow the name in `usage` are those arguments; "PATH..." repeats.
    """

    usage: str
    about: str
    flags: dict[str, Flag]
    run: Callable[..., int]


def train(recipe: Recipe | None) -> Command:
    def run(given: dict[str, Any]) -> int:
        named = given.pop("recipe", None)
        if named and (recipe is None or recipes.find(named).name != recipe.name):
            raise UsageError("--recipe cannot come from a flag file. Give it on the command line.")
        call = api.find_learning_rate if given.pop("find_learning_rate", False) else api.train
        call(recipe=recipe, **given)
        return 0

    flags = {
        "recipe": Flag(
            f"Recipe whose defaults and flags to use: {', '.join(recipes.names())}. By default "
            "finetune; a model that is named without --pretrained trains from scratch."
        ),
        "find_learning_rate": Flag(
            "Instead of the run, train briefly at a rising rate; plot the loss and suggest a rate.",
            False,
            boolean=True,
        ),
    }
    flags |= of_recipe(recipe or request.default_recipe({}))
    usage = "train --data PATH"
    return Command(usage, "Train a classifier, or resume its run.", flags, run)


def _check(given: dict[str, Any], path: str) -> int:
    as_json = given.pop("json", False)
    config = Config(data=path, **given)
    backend.load_tensorflow_quietly()
    from kcv_train.data.check import check

    findings = check(config)
    write([json.dumps(findings.json()) if as_json else findings.text()])
    return 0 if findings.ok else 1


def _pack(given: dict[str, Any], path: str) -> int:
    if "output" not in given:
        raise UsageError("Say where the shards go with --output DIR.")
    output = fields.checked(fields.path, given.pop("output"), "output")
    sizes = {
        name: fields.checked(fields.integer(1), given.pop(name), name)
        for name in ("max_side", "shards")
        if name in given
    }
    config = Config(data=path, **given)
    backend.load_tensorflow_quietly()
    from kcv_train.data.pack import pack

    manifest = pack(config, output, **sizes)
    for name, split in manifest["splits"].items():
        write([f"{name}: {split['count']} images in {len(split['shards'])} shards in {output}"])
    return 0


def _settings(*names: str) -> dict[str, Flag]:
    return {name: of_setting(name, Config()) for name in names}


CHECK = Command(
    "check PATH",
    "Show what is wrong with a dataset. Exits 0 when training can go ahead.",
    {
        "json": Flag("Print one JSON object.", False, boolean=True),
        **_settings(*_READING, "max_damaged_fraction", "validation_fraction"),
    },
    _check,
)
PACK = Command(
    "pack PATH --output DIR",
    "Write any dataset as shuffled TFRecord shards.",
    {
        "output": Flag("Folder for the shards. Required."),
        "max_side": Flag("Shrink pictures so that their longer side is at most this."),
        "shards": Flag("Shards of the largest split; chosen from its size if not given."),
        "seed": Flag("Seed of the records' order.", Config().seed),
        **_settings(*_READING, "max_damaged_fraction"),
    },
    _pack,
)
