"""Gives a Keras classifier without our note the shape of ours, and says what was assumed."""

from typing import Any

import keras
import numpy as np
from keras import layers, ops

from kcv_train.errors import UsageError
from kcv_train.utils import log

_USUAL_SIDE = 224
_LUMA = np.array([[0.299], [0.587], [0.114]], "float32")
_LEAST = 1e-30  # Stands in for a probability of 0.


def adopt(
    model: keras.Model, name: str, framing: dict[str, Any], named: bool
) -> tuple[keras.Model, dict[str, Any]]:
    """Returns a model with "logits" and "probabilities", and a note on it.

    Args:
        framing: What the user said, which need not be assumed.
        named: Whether the user names the classes.
    """
    height, width, channels = _input_shape(model, name)
    open_size = framing.get("image_size", (_USUAL_SIDE, _USUAL_SIDE))
    size = (height or open_size[0], width or open_size[1])
    kind, outputs = _output_kind(model, name, size, channels)
    multi_label, classes = kind == "sigmoid" and outputs > 1, max(outputs, 2)
    ours = [layer.name for layer in model.layers[-2:]] == ["logits", "probabilities"]
    if not (ours and height and width and channels == 3 and outputs > 1):
        model = _wrapped(model, size, channels, kind, outputs)
    assumed = [
        f"it takes {'RGB' if channels == 3 else 'grey'} pixels from 0 to 255",
        f"it gives {'logits' if kind == 'logits' else f'{kind} probabilities'}",
    ]
    if not (height and width) and "image_size" not in framing:
        assumed.append(f"its size is {size[0]}x{size[1]} (--image_size)")
    if "resize_mode" not in framing:
        assumed.append("pictures are cropped at the centre (--resize_mode)")
    if not named:
        assumed.append(f"its classes are numbered 0 to {classes - 1} (--class_names)")
    log.info(f"{name} has no record of its training. Assuming that {'; '.join(assumed)}.")
    return model, {
        "class_names": [str(index) for index in range(classes)],
        "multi_label": multi_label,
        "image_size": size,
        "resize_mode": "crop",
        "eval_crop": 1.0,
        "eval_interpolation": "bicubic",
    }


def _input_shape(model: keras.Model, name: str) -> tuple[int | None, int | None, int]:
    """Returns height, width and channels, which are 0 for grey pixels without an axis of them."""
    try:
        shapes = [tuple(each.shape) for each in model.inputs]
    except (AttributeError, ValueError):  # A subclassed model does not say.
        return None, None, 3
    if len(shapes) == 1 and len(shapes[0]) == 3 and all(shapes[0][1:]):
        return *shapes[0][1:], 0
    if len(shapes) == 1 and len(shapes[0]) == 4 and shapes[0][3] in (1, 3):
        return shapes[0][1:]
    raise UsageError(
        f"{name} takes inputs of shape {', '.join(map(str, shapes))}. An image classifier takes "
        "one, of shape (batch, height, width, 3 or 1)."
    )


def _output_kind(
    model: keras.Model, name: str, size: tuple[int, int], channels: int
) -> tuple[str, int]:
    """Returns "softmax", "sigmoid" or "logits", and the number of outputs."""
    shape = (2, *size, channels) if channels else (2, *size)
    tried = model(np.random.default_rng(0).uniform(0, 255, shape).astype("float32"))
    if len(getattr(tried, "shape", ())) != 2:
        raise UsageError(f"{name} is not a classifier: it does not give one score per class.")
    values = ops.convert_to_numpy(ops.cast(tried, "float32"))
    last = model
    while isinstance(last, keras.Model) and last.layers:
        last = next((x for x in reversed(last.layers) if not _passes_through(x)), None)
    if getattr(last, "activation", None) is keras.activations.sigmoid:
        return "sigmoid", values.shape[1]
    adds_up = values.shape[1] > 1 and values.min() >= 0 and np.allclose(values.sum(1), 1, atol=0.01)
    return "softmax" if adds_up else "logits", values.shape[1]


def _passes_through(layer: keras.Layer) -> bool:
    linear = isinstance(layer, layers.Activation) and layer.activation is keras.activations.linear
    return linear or isinstance(layer, layers.Identity | layers.Dropout | layers.Flatten)


def _wrapped(
    model: keras.Model, size: tuple[int, int], channels: int, kind: str, outputs: int
) -> keras.Model:
    x = images = keras.Input((*size, 3), dtype="float32", name="images")
    if channels != 3:
        grey = layers.Dense(1, use_bias=False, dtype="float32", name="grey")
        x = grey(x) if channels else ops.squeeze(grey(x), -1)
        grey.set_weights([_LUMA])
    x = ops.cast(model(x), "float32")
    if kind == "softmax":
        x = ops.log(ops.maximum(x, _LEAST))
    elif kind == "sigmoid":
        x = ops.log(ops.maximum(x, _LEAST)) - ops.log(ops.maximum(1 - x, _LEAST))
    if outputs == 1:  # The score of the second of two classes.
        x = ops.concatenate([ops.zeros_like(x), x], -1)
    logits = layers.Identity(dtype="float32", name="logits")(x)
    activation = "sigmoid" if kind == "sigmoid" and outputs > 1 else "softmax"
    last = layers.Activation(activation, dtype="float32", name="probabilities")
    return keras.Model(images, last(logits))
