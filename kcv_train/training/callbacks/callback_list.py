"""Dispatches to callbacks, and saves and restores their state."""

import numbers
from collections.abc import Sequence
from typing import Any

import keras

from kcv_train._compat.keras_internals import CALLBACK_STATE
from kcv_train.errors import UsageError
from kcv_train.training.engine.trainer import Trainer

_BATCH_HOOKS = ("on_batch_end", "on_train_batch_end")


class Callbacks(keras.callbacks.CallbackList):
    """Calls each callback in order, on this thread, and not for steps that a resume skips.

    Args:
        first, last: The runner's own, called before and after the others. Their batch hooks get
            no logs, because reading logs makes the host wait for the device.
        stateful: Callbacks whose state goes into checkpoints: the result of their `get_state()`
            if they have it and `set_state()`, or else the counters of Keras's own callbacks.
    """

    def __init__(
        self,
        trainer: Trainer,
        first: Sequence[keras.callbacks.Callback],
        stateful: Sequence[keras.callbacks.Callback],
        last: Sequence[keras.callbacks.Callback],
        **arguments: Any,
    ) -> None:
        super().__init__([*first, *stateful, *last], add_history=True, model=trainer, **arguments)
        self._trainer = trainer
        self._stateful: dict[str, keras.callbacks.Callback] = {}
        for callback in stateful:
            kind = type(callback).__name__
            earlier = sum(name.split("/")[0] == kind for name in self._stateful)
            self._stateful[f"{kind}/{earlier}"] = callback
        self._wants_logs = {
            id(callback)
            for callback in stateful
            for hook in _BATCH_HOOKS
            if getattr(getattr(callback, hook), "__func__", None)
            is not getattr(keras.callbacks.Callback, hook)
        }
        self._restored: dict[str, Any] = {}
        self._skipping = False

    def get_state(self) -> dict[str, Any]:
        return {name: _state_of(callback) for name, callback in self._stateful.items()}

    def set_state(self, state: dict[str, Any]) -> None:
        """Takes effect after `on_train_begin`, in which callbacks reset themselves."""
        self._restored = state

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin(logs)
        for name in self._stateful.keys() & self._restored.keys():
            callback, state = self._stateful[name], self._restored[name]
            if hasattr(callback, "set_state"):
                callback.set_state(state)
            else:
                vars(callback).update({key: state[key] for key in CALLBACK_STATE if key in state})

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._skipping = self._trainer.steps_to_skip > 0
        if not self._skipping:
            super().on_train_batch_begin(batch, logs)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._skipping:
            return
        values = {name: float(value) for name, value in logs.items()} if self._wants_logs else None
        for callback in self.callbacks:
            callback.on_train_batch_end(batch, values if id(callback) in self._wants_logs else None)

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        values = {name: float(value) for name, value in logs.items()}
        for callback in self.callbacks:
            callback.on_test_batch_end(batch, values)


def require_callbacks(callbacks: Sequence[Any], has_schedule: bool) -> None:
    sets_learning_rate = (keras.callbacks.ReduceLROnPlateau, keras.callbacks.LearningRateScheduler)
    for callback in callbacks:
        if not isinstance(callback, keras.callbacks.Callback):
            raise UsageError(f"`callbacks` takes Keras callbacks. Received: {callback!r}.")
        if has_schedule and isinstance(callback, sets_learning_rate):
            raise UsageError(
                f"{type(callback).__name__} cannot set a learning rate that follows a schedule. "
                'Use it with learning_rate_schedule="ReduceOnPlateau".'
            )
        if isinstance(callback, keras.callbacks.BackupAndRestore):
            raise UsageError("Leave out BackupAndRestore: every run saves and resumes by itself.")


def _state_of(callback: keras.callbacks.Callback) -> Any:
    if hasattr(callback, "get_state") and hasattr(callback, "set_state"):
        return callback.get_state()
    values = {name: value for name, value in vars(callback).items() if name in CALLBACK_STATE}
    return {
        name: int(value) if isinstance(value, numbers.Integral) else float(value)
        for name, value in values.items()
        if isinstance(value, numbers.Real)
    }
