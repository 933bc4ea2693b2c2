"""`kcv-train check`."""

import json
from typing import Any

from kcv_train.cli.command import Command
from kcv_train.cli.flags import Flag, of_settings
from kcv_train.cli.output import write
from kcv_train.config import Config, Group, names_in
from kcv_train.runtime import backend


def _run(given: dict[str, Any], path: str) -> int:
    as_json = given.pop("json", False)
    config = Config(data=path, **given)
    backend.load_tensorflow_quietly()
    from kcv_train.data.check.checker import check

    findings = check(config)
    write([json.dumps(findings.json()) if as_json else findings.text()])
    return 0 if findings.ok else 1


COMMAND = Command(
    "check PATH",
    "Show what is wrong with a dataset. Exits 0 when training can go ahead.",
    {
        "json": Flag("Print one JSON object.", False, boolean=True),
        **of_settings([*names_in(Group.SPLITS, Group.READING, Group.LAYOUT), "pixel_range"]),
    },
    _run,
)
