"""Finds out what the `pretrained` setting points to."""

import dataclasses
import hashlib
import os
import posixpath
from typing import Any

from kcv_train import paths
from kcv_train.config import FRAMING
from kcv_train.errors import UsageError
from kcv_train.models import saved_header, weights_index
from kcv_train.models.weights import hub_config
from kcv_train.models.weights.hub_config import Published

_FILES = ("best.keras", "model.safetensors", "config.json", "preprocessor_config.json")


@dataclasses.dataclass(frozen=True)
class KerasFile:
    """Weights in a Keras format. Only a `.keras` file of ours has more than `file`."""

    file: str
    model_name: str | None = None
    framing: dict[str, Any] = dataclasses.field(default_factory=dict)
    class_names: tuple[str, ...] | None = None


def find(pretrained: bool | str, model_name: str | None) -> Published | KerasFile | None:
    """Downloads if need be. None: no weights, or those that the model's own package fetches."""
    if pretrained is True:
        pretrained = weights_index.HUB_WEIGHTS.get(str(model_name), False)
    if isinstance(pretrained, bool):
        return None
    if pretrained.startswith("hf://"):
        return hub_config.from_hub(pretrained)
    path = _copied(pretrained) if paths.is_remote(pretrained) else os.path.expanduser(pretrained)
    if os.path.isdir(path):
        if os.path.isfile(best := os.path.join(path, "best.keras")):
            return _keras_file(best)
        if os.path.isfile(os.path.join(path, "model.safetensors")):
            return hub_config.from_folder(path)
        raise UsageError(
            f"{pretrained} has neither a run's best.keras nor a model.safetensors. Give the "
            f"weights file itself, or for a KerasHub preset --model_name keras_hub:{pretrained}."
        )
    if not os.path.isfile(path):
        raise UsageError(
            f"`pretrained` is {pretrained}, which does not exist. Give true, a file, a run folder "
            "or hf://owner/name."
        )
    if path.endswith(".safetensors"):
        folder, name = os.path.split(path)
        described = weights_index.names_its_model(path)
        return hub_config.from_folder(folder or ".", name) if described else Published(path)
    if path.endswith((".keras", ".h5", ".hdf5")):
        return _keras_file(path)
    raise UsageError(
        f"{pretrained} is no .keras, .h5 or .safetensors file. PyTorch's .pt, .pth and .bin are "
        "pickles, which can run code and are never opened: save the weights as .safetensors."
    )


def _keras_file(path: str) -> KerasFile:
    if (note := saved_header.read(path)) is None:
        return KerasFile(path)
    framing = {name: note[name] for name in FRAMING if note.get(name) is not None}
    return KerasFile(path, note["model_name"], framing, tuple(note.get("class_names", ())) or None)


def _copied(remote: str) -> str:
    """Returns a local copy of a remote file, or of the files that matter in a remote folder."""
    import tensorflow as tf

    gfile = tf.io.gfile
    try:
        is_folder = gfile.isdir(remote)
        files = [posixpath.join(remote, name) for name in _FILES] if is_folder else [remote]
        stats = {file: gfile.stat(file) for file in files if gfile.exists(file)}
        version = repr([(file, stat.length, stat.mtime_nsec) for file, stat in stats.items()])
        folder = paths.cache_dir() / "weights" / hashlib.sha256(version.encode()).hexdigest()[:16]
        folder.mkdir(parents=True, exist_ok=True)
        for file in stats:
            if not (local := folder / posixpath.basename(file)).exists():
                gfile.copy(file, partial := f"{local}.{os.getpid()}", overwrite=True)
                os.replace(partial, local)
    except tf.errors.OpError as error:
        raise UsageError(
            f"`pretrained` is {remote}, which cannot be read ({error.message}). Check the path "
            "and your credentials."
        ) from None
    return str(folder if is_folder else folder / posixpath.basename(remote))
