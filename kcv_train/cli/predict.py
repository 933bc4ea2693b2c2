"""`kcv-train predict`."""

import collections
from collections.abc import Iterator
from typing import Any

from kcv_train.cli import output
from kcv_train.cli.command import Command
from kcv_train.cli.evaluate import SHARED_FLAGS
from kcv_train.cli.flags import Flag
from kcv_train.config import parsers
from kcv_train.errors import UsageError
from kcv_train.inference import prediction_formats
from kcv_train.inference.prediction import Prediction, predict
from kcv_train.utils import log
from kcv_train.utils.text import plural, printable


def _run(given: dict[str, Any], model: str, *paths: str) -> int:
    asked = [name for name in ("json", "csv") if given.pop(name, False)]
    if len(asked) > 1:
        raise UsageError("Choose one of --json and --csv.")
    if (target := given.pop("output", None)) is not None:
        output.require_usable(target := parsers.checked(parsers.path, target, "output"))
    lines = prediction_formats.FORMATS[
        asked[0] if asked else output.format_of(target or "") or "table"
    ]
    predictions = predict(model, paths, stream=True, **given)
    counts: collections.Counter[bool] = collections.Counter()

    def readable() -> Iterator[Prediction]:
        for prediction in predictions:
            counts[prediction.error is None] += 1
            if prediction.error is None:
                yield prediction
            else:
                log.warn(printable(f"Cannot read {prediction.path}: {prediction.error}."))

    output.write(lines(readable()), target)
    failed = f"; {counts[False]:,} could not be read" if counts[False] else ""
    place = f" The results are in {target}." if target else ""
    log.info(f"Classified {plural(counts[True], 'image')}{failed}.{place}")
    return 1 if failed else 0


COMMAND = Command(
    "predict MODEL PATH...",
    "Classify image files, folders or patterns. Exits 1 if any cannot be read.",
    {
        "top": Flag("Classes to give for each image.", 5),
        "json": Flag("Print a line of JSON per image.", False, boolean=True),
        "csv": Flag("Print a row of CSV per image.", False, boolean=True),
        "output": Flag("File to write instead; the ending .csv or .jsonl chooses that format."),
        **SHARED_FLAGS,
    },
    _run,
)
