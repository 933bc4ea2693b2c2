"""Walks and replays the graph of a functional model."""

import contextlib
from collections.abc import Iterator

import keras
from keras import KerasTensor

from kcv_train._compat import keras_internals
from kcv_train.errors import UsageError, first_sentence


def is_graph(layer: keras.Operation) -> bool:
    return isinstance(layer, keras.Function | keras.Sequential)


def replay(model: keras.Model, x: KerasTensor) -> KerasTensor:
    """Applies a model's own layers to `x`, which may be of another size than the model's input."""
    if isinstance(model, keras.Sequential):
        for layer in model.layers:
            x = _call(layer, x)
        return x
    outputs = keras_internals.run_graph(model, x, _call)
    return outputs[0] if isinstance(outputs, list | tuple) and len(outputs) == 1 else outputs


def _call(operation: keras.Operation, *args: object, **kwargs: object) -> KerasTensor:
    x = args[0] if args else None
    if is_graph(operation) and operation.built and isinstance(x, KerasTensor):
        sides = zip(operation.inputs[0].shape[1:], x.shape[1:], strict=False)
        if any(fixed not in (None, side) for fixed, side in sides):
            inputs = keras.Input(x.shape[1:], dtype=x.dtype)
            operation = keras.Model(inputs, replay(operation, inputs), name=operation.name)
    return operation(*args, **kwargs)


def resized(model: keras.Model, size: tuple[int, int]) -> keras.Model:
    """Returns a model of the same layers and variables that takes images of another size."""
    if tuple(model.inputs[0].shape[1:3]) == tuple(size):
        return model

    def call(operation: keras.Operation, *args: object, **kwargs: object) -> KerasTensor:
        if operation.name == "logits":  # A layer's `input` and `output` are its first call's.
            operation = keras_internals.uncalled_copy(operation)
        return _call(operation, *args, **kwargs)

    images = keras.Input((*size, 3), dtype="float32", name="images")
    with resizing(model, size):
        return keras.Model(images, keras_internals.run_graph(model, images, call), name=model.name)


@contextlib.contextmanager
def resizing(model: keras.Model, size: tuple[int, int]) -> Iterator[None]:
    """Raises a UsageError if the model cannot take the other image size."""
    try:
        yield
    except (ValueError, TypeError, RuntimeError) as error:
        height, width = model.inputs[0].shape[1:3]
        raise UsageError(
            f"{model.name} was built for {height}x{width} images and cannot take "
            f"{size[0]}x{size[1]}: {first_sentence(error)}. Keep to one size, or use a model "
            "that pools its last feature map."
        ) from error
