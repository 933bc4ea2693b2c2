"""Puts a safetensors file with PyTorch's names and layouts into one of our models."""

import contextlib
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import safetensors

from kcv_train.errors import UsageError
from kcv_train.models.architectures.vit_layers import Tokens, bicubic_matrix
from kcv_train.utils.text import some

Arrays = dict[str, np.ndarray]

Renames = Sequence[tuple[str, Any]]
_CLASSIFIER = (r"^(classifier(\.1)?|fc|head(\.fc)?)\.(?=weight|bias)", "logits.")
#: Counters, and what only pretraining or transformers' pooled output uses.
_UNUSED = re.compile(r"num_batches_tracked$|mask_token$|^(vit\.)?pooler\.dense\.")
_WEIGHTS = {
    "kernel": "weight",
    "gamma": "weight",
    "token": "latent",
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}
_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2"}


def load(backbone: keras.Model, path: str, renames: Renames) -> list[list[np.ndarray]]:
    """Sets every weight of a model without its classifier, and returns the file's classifier."""
    arrays = _read(path, renames)
    head = [arrays.pop(f"logits_{part}", None) for part in ("weight", "bias")]
    missing = []
    for layer in backbone.layers:
        if isinstance(layer, Tokens) and layer.grid:
            _split_positions(arrays, layer)
        for weight in layer.weights:
            key = f"{layer.name}_{_WEIGHTS.get(weight.name, weight.name)}"
            if key not in arrays:
                missing.append(key)
                continue
            value = _in_keras_layout(arrays.pop(key), layer, weight)
            if value.shape != tuple(weight.shape):
                raise _mismatch(
                    backbone, path, f"{key} is {value.shape}, not {tuple(weight.shape)}"
                )
            weight.assign(value)
    if missing:
        raise _mismatch(backbone, path, f"the file lacks {some(missing, 3)}")
    if arrays:
        raise _mismatch(backbone, path, f"the model has no place for {some(sorted(arrays), 3)}")
    kernel, bias = head
    if kernel is None:
        return []
    return [[kernel.T, np.zeros(len(kernel), "float32") if bias is None else bias]]


def _in_keras_layout(value: np.ndarray, layer: keras.Layer, weight: keras.Variable) -> np.ndarray:
    if weight.name == "token":
        return value.ravel()
    if weight.name != "kernel":
        return value
    if value.ndim != 4:
        return value.T
    if isinstance(layer, keras.layers.DepthwiseConv2D):
        return value.transpose(2, 3, 0, 1)
    is_dense = isinstance(layer, keras.layers.Dense) and value.shape[2:] == (1, 1)
    return value[:, :, 0, 0].T if is_dense else value.transpose(2, 3, 1, 0)


def shapes(path: str) -> dict[str, list[int]]:
    """Returns the shape of each weight, by its stored name, without reading any."""
    with _reading(path), safetensors.safe_open(path, "numpy") as file:
        return {name: file.get_slice(name).get_shape() for name in list(file.keys())}


def count_classes(path: str) -> int:
    """Returns how many classes the file's classifier has, or 0 if there is none."""
    heads = [shape for name, shape in shapes(path).items() if _our_name(name) == "logits_weight"]
    return heads[0][0] if heads else 0


def resample(positions: np.ndarray, grid: tuple[int, ...]) -> np.ndarray:
    """Interpolates a [rows, columns, width] table of positions."""
    rows, columns = map(bicubic_matrix, positions.shape[:2], grid)
    return columns @ np.tensordot(rows, positions, 1)


@contextlib.contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except (OSError, safetensors.SafetensorError) as error:
        raise UsageError(
            f"{path} is not a complete safetensors file ({error}). Download it again."
        ) from None


def _our_name(name: str, renames: Renames = ()) -> str:
    for pattern, replacement in (*renames, _CLASSIFIER):
        name = re.sub(pattern, replacement, name)
    return name.replace(".", "_")


def _read(path: str, renames: Renames) -> Arrays:
    with _reading(path), open(path, "rb") as file:
        stored = safetensors.deserialize(file.read())  # Its NumPy reader lacks bfloat16.
    arrays = {}
    for name, tensor in stored:
        if _UNUSED.search(name):
            continue
        if tensor["dtype"] == "BF16":  # The upper half of a float32.
            value = (np.frombuffer(tensor["data"], "<u2").astype("<u4") << 16).view("<f4")
        elif tensor["dtype"] in _DTYPES:
            value = np.frombuffer(tensor["data"], _DTYPES[tensor["dtype"]])
        else:
            raise UsageError(f"{path} holds {tensor['dtype']} weights. Give unquantised ones.")
        arrays[_our_name(name, renames)] = value.astype("float32", copy=False).reshape(
            tensor["shape"]
        )
    for name in [name for name in arrays if "_attn_query_" in name]:
        three = [name.replace("query", part) for part in ("query", "key", "value")]
        if all(part in arrays for part in three):
            arrays[name.replace("query", "qkv")] = np.concatenate([arrays.pop(x) for x in three])
    return arrays


def _split_positions(arrays: Arrays, layer: Tokens) -> None:
    if "pos_embed" not in arrays or layer.class_token != ("cls_token" in arrays):
        return
    table = arrays["pos_embed"][0]
    side = math.isqrt(len(table))
    before = len(table) - side * side  # DeiT III's class token has no position.
    if before not in (0, int(layer.class_token)):
        return
    del arrays["pos_embed"]
    arrays["tokens_positions"] = resample(table[before:].reshape(side, side, -1), layer.grid or ())
    if layer.class_token:
        arrays["tokens_class_token"] = arrays.pop("cls_token").ravel()
        arrays["tokens_class_position"] = table[0] if before else np.zeros_like(table[0])


def _mismatch(model: keras.Model, path: str, problem: str) -> UsageError:
    return UsageError(
        f"{path} does not fit {model.name}: {problem}. Check `model_name` and `model_kwargs`."
    )
