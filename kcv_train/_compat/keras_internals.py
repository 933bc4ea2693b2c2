"""What we need of Keras that it has no public API for."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import KerasTensor

#: What EarlyStopping, ReduceLROnPlateau and ModelCheckpoint remember between epochs.
CALLBACK_STATE = ("best", "best_epoch", "wait", "cooldown_counter")


def producer(tensor: KerasTensor) -> keras.Operation:
    """Returns the layer or operation whose call gave this tensor."""
    return tensor._keras_history.operation


def input_of(tensor: KerasTensor) -> KerasTensor:
    """Returns the first input of the call that gave this tensor."""
    operation, node, _ = tensor._keras_history
    return operation._inbound_nodes[node].input_tensors[0]


def calls_in(model: keras.Function) -> list[tuple[keras.Operation, list[Any], list[Any]]]:
    """Returns (operation, inputs, outputs) for each call in a graph, from its inputs on."""
    by_depth = model._nodes_by_depth
    nodes = (node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth])
    return [(node.operation, node.input_tensors, node.outputs) for node in nodes]


def run_graph(model: keras.Function, x: KerasTensor, call: Callable[..., Any]) -> Any:
    """Goes through a graph from any tensor, with `call(operation, *args, **kwargs)` at each node.

    `keras.models.clone_model` does this only from a new `keras.Input`.
    """
    return model._run_through_graph(x, operation_fn=lambda operation: operation, call_fn=call)


def uncalled_copy(layer: keras.Layer) -> keras.Layer:
    """Returns a layer with the same variables that has never been called."""
    copy = object.__new__(type(layer))
    vars(copy).update(vars(layer), _inbound_nodes=[], _outbound_nodes=[])
    return copy


def all_layers(layer: keras.Layer) -> list[keras.Layer]:
    """Returns a layer and those inside it, at any depth."""
    return list(layer._flatten_layers())


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    """Returns the layers directly inside one. Only a model lists them publicly."""
    return list(layer._flatten_layers(include_self=False, recursive=False))


def override_call(layer: keras.Layer, call: Callable[..., Any] | None) -> None:
    """Replaces one layer's `call` without Keras tracking the change. None undoes that."""
    if call is None:
        del vars(layer)["call"]
    else:
        vars(layer)["call"] = call


def application_family(constructor: Callable[..., keras.Model]) -> str:
    """Returns the family of a model in `keras.applications`, such as "resnet_v2"."""
    return constructor.__module__.rpartition(".")[2]


def sync_jax_state(model: keras.Model) -> None:
    """Writes the values that `fit()` holds on JAX back into the model's variables."""
    if hasattr(model, "state_sync"):
        model.state_sync()
    else:  # Keras 3.15.
        model.jax_state_sync()


def jax_state_variables(model: keras.Model) -> list[Sequence[keras.Variable]]:
    """Returns the groups of variables whose values `fit()` passes to a train function on JAX.

    The metrics' values follow them. A test function gets no optimizer variables.
    """
    return [model.trainable_variables, model.non_trainable_variables, model.optimizer.variables]


class StatelessUpdates:
    """Makes an optimizer's `update_step` obey `keras.StatelessScope`.

    On TensorFlow, Keras's optimizers reach past Keras variables to the `tf.Variable` inside.
    """

    def assign(self, variable: keras.Variable, value: Any) -> None:
        variable.assign(value)

    def assign_add(self, variable: keras.Variable, value: Any) -> None:
        variable.assign_add(value)

    def assign_sub(self, variable: keras.Variable, value: Any) -> None:
        variable.assign_sub(value)

    def _var_key(self, variable: keras.Variable) -> int:
        return id(variable)


def moments(
    optimizer: keras.optimizers.Adam | keras.optimizers.Lamb, weight: keras.Variable
) -> tuple[keras.Variable, keras.Variable]:
    """Returns the running averages of a weight's gradient and of its square."""
    index = optimizer._get_variable_index(weight)
    return optimizer._momentums[index], optimizer._velocities[index]
