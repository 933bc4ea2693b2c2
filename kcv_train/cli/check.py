"""`kcv-train check`."""

import json
from typing import Any

from kcv_train.cli.command import Command
from kcv_train.cli.flags import Flag, of_setting
from kcv_train.cli.output import write
from kcv_train.config import Config
from kcv_train.runtime import backend

_READING = ("validation_data", "data_format", "train_split", "label_base", "class_names")


def _run(given: dict[str, Any], path: str) -> int:
    as_json = given.pop("json", False)
    config = Config(data=path, **given)
    backend.load_tensorflow_quietly()
    from kcv_train.data.check.checker import check

    findings = check(config)
    write([json.dumps(findings.json()) if as_json else findings.text()])
    return 0 if findings.ok else 1


def _settings(*names: str) -> dict[str, Flag]:
    return {name: of_setting(name, Config()) for name in names}


COMMAND = Command(
    "check PATH",
    "Show what is wrong with a dataset. Exits 0 when training can go ahead.",
    {
        "json": Flag("Print one JSON object.", False, boolean=True),
        **_settings(*_READING, "max_damaged_fraction", "validation_fraction"),
    },
    _run,
)
