"""`kcv-train models`."""

from typing import Any

from kcv_train.cli import output
from kcv_train.cli.command import Command
from kcv_train.config import Config
from kcv_train.runtime import backend


def _run(given: dict[str, Any]) -> int:
    backend.select(Config())
    from kcv_train.models import listing

    output.write([listing.text()])
    return 0


COMMAND = Command(
    "models", "List the models, with their size, speed and pretrained weights.", {}, _run
)
