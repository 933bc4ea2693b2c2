"""Tries the user's code once, so that a mistake shows before an epoch is spent."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf
from keras import ops

from kcv_train.errors import UsageError, reason
from kcv_train.runs import model_file
from kcv_train.training.workloads.multi_loss.task import Measure
from kcv_train.training.workloads.multi_loss.task_objective import MultiLossObjective, call


@contextlib.contextmanager
def _explained(what: str, fix: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"{what} ({reason(error)}). {fix}") from error


def try_out(
    network: keras.Model,
    losses: MultiLossObjective,
    summaries: Measure | None,
    firsts: Mapping[str, Any],
) -> None:
    """`firsts` has the first batch of the training data and of each evaluation set."""
    for part, first in firsts.items():
        batch = keras.tree.map_structure(ops.convert_to_tensor, first)
        rows, holds = len(next(iter(first.values()))), f"That batch holds {', '.join(batch)}."
        with _explained(f"The model fails on the first {part} batch", holds):
            outputs = call(network, batch, False)
        for name, measure in losses.measures.items():
            with _explained(f"{name!r} fails on the first {part} batch", holds):
                shape = tuple(ops.cast(measure(batch, outputs), "float32").shape)
            if shape[:1] not in ((), (rows,)):
                raise UsageError(
                    f"{name!r} must give values for each of the batch's {rows} examples, or one "
                    f"for them all. It gave the shape {shape}."
                )
        with _explained(f"`summaries` fails on the first {part} batch", holds):
            dict(summaries(batch, outputs) if summaries else {})
    with _explained("A loss's weight cannot be compiled", "Use keras.ops.where, not `if`."):
        if keras.backend.backend() == "jax":
            import jax

            jax.eval_shape(losses.weights_at, 0)
        else:
            tf.function(losses.weights_at, autograph=False).get_concrete_function(tf.constant(0))
    with _explained("The model cannot be saved", "Give each layer of your own a `get_config`."):
        model_file.keras_bytes(network, {})
