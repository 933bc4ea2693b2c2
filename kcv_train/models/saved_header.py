"""What a `.keras` file of ours says about itself, read without Keras."""

import json
import zipfile
from typing import Any

from kcv_train.runs.file_names import KERAS_CONFIG, NOTE, NOTE_VERSION, require_version


def read(path: str) -> dict[str, Any] | None:
    """Returns the file's note with its "model_name", or None if another program wrote it."""
    try:
        with zipfile.ZipFile(path) as archive:
            model = json.loads(archive.read(KERAS_CONFIG))["config"]
            last = [layer["config"]["name"] for layer in model["layers"][-2:]]
            has_note = NOTE in archive.namelist()
            note = json.loads(archive.read(NOTE)) if has_note else {}
    except (OSError, zipfile.BadZipFile, KeyError, TypeError, ValueError):
        return None
    require_version(note.get("format_version", NOTE_VERSION), NOTE_VERSION, path)
    return {**note, "model_name": model["name"]} if last == ["logits", "probabilities"] else None
