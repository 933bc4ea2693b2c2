"""Walks and replays the graph of a functional model."""

import contextlib
import re
from collections.abc import Iterator

import keras
from keras import KerasTensor

from kcv_train.errors import UsageError


def producer(tensor: KerasTensor) -> keras.Operation:
    return tensor._keras_history.operation


def before(tensor: KerasTensor) -> KerasTensor:
    """Returns the first input of the call that gave this tensor."""
    operation, node, _ = tensor._keras_history
    return operation._inbound_nodes[node].input_tensors[0]


def is_graph(layer: keras.Operation) -> bool:
    return isinstance(layer, keras.Function | keras.Sequential)


def cause(error: Exception) -> str:
    """Returns the sentence that matters in one of Keras's long messages."""
    lines = [line for line in re.sub(r"\x1b\[\d+m", "", str(error)).splitlines() if line.strip()]
    line = next((x for x in lines if not x.startswith("Exception encountered")), repr(error))
    return re.split(r"[;.]? (Received|Full object config)", line)[0].strip().rstrip(".")[:300]


def replay(model: keras.Model, x: KerasTensor) -> KerasTensor:
    """Applies a model's own layers to `x`, which may be of another size than the model's input."""
    if isinstance(model, keras.Sequential):
        for layer in model.layers:
            x = _call(layer, x)
        return x
    outputs = model._run_through_graph(x, operation_fn=lambda op: op, call_fn=_call)
    return outputs[0] if isinstance(outputs, list | tuple) and len(outputs) == 1 else outputs


def _call(operation: keras.Operation, *args: object, **kwargs: object) -> KerasTensor:
    x = args[0] if args else None
    if is_graph(operation) and operation.built and isinstance(x, KerasTensor):
        sides = zip(operation.inputs[0].shape[1:], x.shape[1:], strict=False)
        if any(fixed not in (None, side) for fixed, side in sides):
            inputs = keras.Input(x.shape[1:], dtype=x.dtype)
            operation = keras.Model(inputs, replay(operation, inputs), name=operation.name)
    return operation(*args, **kwargs)


def _twin(layer: keras.Layer) -> keras.Layer:
    """Returns a layer with the same variables that has never been called."""
    twin = object.__new__(type(layer))
    vars(twin).update(vars(layer), _inbound_nodes=[], _outbound_nodes=[])
    return twin


def resized(model: keras.Model, size: tuple[int, int]) -> keras.Model:
    """Returns a model of the same layers and variables that takes images of another size."""
    if tuple(model.inputs[0].shape[1:3]) == tuple(size):
        return model
    images = keras.Input((*size, 3), dtype="float32", name="images")
    with resizing(model, size):
        # A layer's `input` and `output` are those of its first call, so "logits" needs a twin.
        outputs = model._run_through_graph(
            images, operation_fn=lambda op: _twin(op) if op.name == "logits" else op, call_fn=_call
        )
    return keras.Model(images, outputs, name=model.name)


@contextlib.contextmanager
def resizing(model: keras.Model, size: tuple[int, int]) -> Iterator[None]:
    """Explains a model's failure to take another size."""
    try:
        yield
    except (ValueError, TypeError, RuntimeError) as error:
        height, width = model.inputs[0].shape[1:3]
        raise UsageError(
            f"{model.name} was built for {height}x{width} images and cannot take "
            f"{size[0]}x{size[1]}: {cause(error)}. Keep to one size, or use a model that pools "
            "its last feature map."
        ) from error


def adopt_precision(model: keras.Model) -> None:
    """Gives a loaded model the precision of this run; what scales pixels stays in float32."""
    exact = keras.layers.InputLayer | keras.layers.Rescaling | keras.layers.Normalization
    for layer in model._flatten_layers():
        stays = isinstance(layer, exact) or getattr(layer, "_always_float32", False)
        if not stays and layer.variable_dtype == "float32":
            layer.dtype_policy = keras.config.dtype_policy()
