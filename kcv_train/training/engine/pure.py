"""Runs code that assigns to Keras variables as a pure function of their values.

This is what lets one training step serve TensorFlow and JAX, and lets a step be thrown away whole.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import keras

Tensor = Any
Result = TypeVar("Result")


def run(
    variables: Sequence[keras.Variable], values: Sequence[Tensor], action: Callable[[], Result]
) -> tuple[Result, list[Tensor]]:
    """Returns what `action` returns, and the values after it. The variables stay untouched."""
    with keras.StatelessScope(list(zip(variables, values, strict=True))) as scope:
        result = action()
    return result, [scope.get_current_value(variable) for variable in variables]


def when(
    condition: Tensor, variables: Sequence[keras.Variable], action: Callable[[], None]
) -> None:
    """Inside `run`: does `action`, which may use only `variables`, if `condition` is true."""
    values = [variable.value for variable in variables]
    after = keras.ops.cond(condition, lambda: run(variables, values, action)[1], lambda: values)
    for variable, value in zip(variables, after, strict=True):
        variable.assign(value)
