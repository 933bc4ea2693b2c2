"""A network as the bytes of a `.keras` or weights file, and back."""

import contextlib
import io
import json
import logging
import pathlib
import tempfile
import zipfile
from collections.abc import Iterator
from typing import Any

import keras

from kcv_train.runs.file_names import NOTE, NOTE_VERSION, require_version


def keras_bytes(network: keras.Model, note: dict[str, Any]) -> bytes:
    """Returns a `.keras` file that also says what its model expects and how it scored."""
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "model.keras")
        network.save(path)
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr(NOTE, json.dumps({"format_version": NOTE_VERSION, **note}))
        return path.read_bytes()


def weights_bytes(network: keras.Model, name: str) -> bytes:
    """Returns the file that `load_weights` expects under this name: it goes by the ending."""
    with tempfile.TemporaryDirectory() as folder:
        if name.endswith(".weights.h5"):
            path = pathlib.Path(folder, "model.weights.h5")
            network.save_weights(path)
        else:
            path = pathlib.Path(folder, "model.h5")
            logger = logging.getLogger("absl")  # It calls the format legacy, at every save.
            was_disabled, logger.disabled = logger.disabled, True
            try:
                network.save(path)
            finally:
                logger.disabled = was_disabled
        return path.read_bytes()


def note_of(data: bytes | None, what: str = "The saved model") -> dict[str, Any] | None:
    """Returns the note in a `.keras` file, or None if the file is missing or damaged."""
    try:
        with zipfile.ZipFile(io.BytesIO(data or b"")) as archive:
            note = None if archive.testzip() else json.loads(archive.read(NOTE))
    except (zipfile.BadZipFile, KeyError, ValueError):
        return None
    if note is not None:
        require_version(note["format_version"], NOTE_VERSION, what)
    return note


def quick_initialisers() -> contextlib.AbstractContextManager[Any]:
    """JAX's usual generator can take seconds to compile for each small kernel that is drawn."""
    if keras.backend.backend() != "jax":
        return contextlib.nullcontext()
    import jax

    return jax.threefry_partitionable(False)


@contextlib.contextmanager
def _as_file(data: bytes) -> Iterator[pathlib.Path]:
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "model.keras")
        path.write_bytes(data)
        yield path


def load(data: bytes) -> keras.Model:
    with _as_file(data) as path, quick_initialisers():
        return keras.saving.load_model(path, compile=False)


def load_weights(network: keras.Model, data: bytes) -> None:
    with _as_file(data) as path:
        network.load_weights(path)


def with_member(data: bytes, name: str, content: bytes) -> bytes:
    """Returns the `.keras` file with one member of its archive replaced."""
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(result, "w") as new:
        for member in old.infolist():
            new.writestr(member, content if member.filename == name else old.read(member))
    return result.getvalue()


def with_note(data: bytes, note: dict[str, Any]) -> bytes:
    return with_member(data, NOTE, json.dumps(note).encode())
