"""The model that `fit()` is called on: a network with this package's training step."""

import abc
import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from kcv_train._compat import keras_internals, keras_optimizers
from kcv_train.errors import UsageError
from kcv_train.runtime.devices import Devices
from kcv_train.training.engine.objective import ExampleOutputs, Objective
from kcv_train.training.engine.param_groups import ParamGroups
from kcv_train.training.engine.pure import Tensor
from kcv_train.training.engine.resident import (
    BatchSpec,
    DeviceBatches,
    MakeBatch,
    Read,
    ResidentSteps,
)
from kcv_train.training.engine.step import Batch, FrozenModel, Step
from kcv_train.training.engine.updater import Updater

_NETWORK_METHODS = (
    "save", "save_weights", "load_weights", "export", "summary", "get_layer", "get_config",
    "to_json",
)  # fmt: skip


@dataclasses.dataclass
class LastStep:
    """What callbacks may want to know of the step just taken, beyond its metrics."""

    #: The scalars from `Updater.apply`. Reading one waits for the device to finish the step.
    health: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    #: Seconds spent waiting for batches, and steps taken, since callbacks were last called.
    waited: float = 0.0
    steps: int = 1


def _of_network(name: str) -> property:
    return property(lambda trainer: getattr(trainer.network, name))


class BaseTrainer(keras_internals.AlreadyBuilt, keras.Model, abc.ABC):
    """Wraps a network for `fit()`. Callbacks that save, load or inspect it reach the network.

    Attributes:
        steps_to_skip: Steps of this epoch that have been taken already, before a checkpoint or
            in one call. `fit()` counts every step, so it passes over these without data or work.
        steps_per_call: How many are taken between callbacks, of the epoch's `steps_left`.
        source: Yields batches that are on the devices, instead of the data that Keras was given.
        resident: Is set while `fit()` trains on data that the devices hold.
        teacher: Must be set before the first training step.
        on_evaluated: Is called with each evaluated batch's outputs, from all devices, in NumPy.
    """

    inputs, outputs, input, output = map(_of_network, ("inputs", "outputs", "input", "output"))
    layers, input_shape, output_shape = map(_of_network, ("layers", "input_shape", "output_shape"))

    def __init__(self, network: keras.Model, devices: Devices) -> None:
        super().__init__(name=network.name, dtype="float32", autocast=False)
        self.network, self.devices = network, devices
        self.built = True
        for method in _NETWORK_METHODS:
            setattr(self, method, getattr(network, method))
        self.steps_to_skip, self.steps_per_call, self.steps_left = 0, 1, 1
        self.sync_batch_norm = False
        self.last = LastStep()
        self.source: Iterator[Batch] | None = None
        self.teacher: FrozenModel | None = None
        self.on_evaluated: Callable[[ExampleOutputs], None] | None = None
        self._step: Step | None = None
        self.resident: ResidentSteps | None = None
        self._validation: DeviceBatches | None = None
        self._batch_norm_batches: Any = None
        self._resumed_metrics = self._averaged = False

    def set_up(
        self, objective: Objective, updater: Updater, groups: ParamGroups, batch_size: int
    ) -> None:
        """Takes the place of Keras's `compile()`."""
        # On JAX the compiler splits the batch, so the step sees all of it.
        replicas = 1 if self.devices.plan.backend == "jax" else self.devices.plan.replicas
        self._step = Step(self.network, objective, updater, groups, batch_size, replicas)
        super().compile(optimizer=updater.optimizer, jit_compile=False, auto_scale_loss=False)
        self.show_loss(objective.keras_loss)
        self.compile_validation()
        self.compile_training()

    def __getattr__(self, name: str) -> Any:
        """Lets a callback reach what the user's own model has, such as `self.model.encoder`."""
        if name.startswith("_") or "network" not in vars(self):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return getattr(self.network, name)

    def show_loss(self, loss: Any) -> None:
        """Sets what callbacks find in `loss`, without Keras tracking what is in it."""
        object.__setattr__(self, "loss", loss)

    @property
    def step(self) -> Step:
        assert self._step
        return self._step

    @abc.abstractmethod
    def compile_validation(self) -> None:
        """Makes the function that `evaluate()` calls."""

    @abc.abstractmethod
    def placeholder_data(self) -> Any:
        """Returns endless data to give Keras while `source` is read."""

    @abc.abstractmethod
    def to_devices(self, data: Any, of_all_hosts: bool) -> Batch:
        """Puts a structure of NumPy arrays on the devices, which need not divide its rows.

        Returns:
            For each replica: its rows; a vector as long as those of them that are not padding;
            and for each row, the replica's number of rows over the mean number.
        """

    @abc.abstractmethod
    def cache_on_devices(self, count: int, read: Read) -> Any:
        """Puts an equal part of `count` examples on each device. A host reads only its own.

        The last parts may reach beyond `count`.
        """

    @abc.abstractmethod
    def resident_batch(self, cached: Any, make: MakeBatch, spec: BatchSpec) -> Batch:
        """Makes a batch of cached examples, on the devices."""

    @abc.abstractmethod
    def to_host(self, batch: Batch) -> Batch:
        """Returns all of a batch that is on the devices, in NumPy. Every host must call it."""

    @abc.abstractmethod
    def compile_training(self) -> None:
        """Makes the functions that depend on which layers are frozen."""

    @abc.abstractmethod
    def batch_statistics(self, batches: Any) -> Iterator[dict[int, Tensor]]:
        """Yields each batch's BatchNorm statistics, by position in `step.variables`.

        Args:
            batches: A `tf.data.Dataset`, or `DeviceBatches`.
        """

    @abc.abstractmethod
    def trial_step(self, batch: Batch, training: bool) -> None:
        """Runs a step's passes on one device, waits for them, and changes nothing."""

    def require_on_devices(self) -> None:
        """Refuses a network whose variables were not made for these devices."""

    def sync(self) -> None:
        """Makes the variables current. During `fit()` JAX keeps their values elsewhere."""

    def call(self, inputs: Any, training: bool = False) -> Any:
        return self.network(inputs, training=training)

    @property
    def non_trainable_variables(self) -> list[keras.Variable]:
        """With the step's own state, so that `fit()` carries it on JAX."""
        own = self._step.updater.state if self._step else []
        return [*self.network.non_trainable_variables, *own]

    @property
    def metrics(self) -> list[keras.metrics.Metric]:
        return self._step.objective.metrics if self._step else []

    def get_metrics_result(self) -> dict[str, Tensor]:
        return self.step.objective.results()

    def reset_metrics(self) -> None:
        if self._resumed_metrics:
            self._resumed_metrics = False
        else:
            super().reset_metrics()

    def next_batch(self, iterator: Iterator[Batch]) -> Batch:
        start = time.perf_counter()
        batch = next(self.source or iterator)
        self.last.waited += time.perf_counter() - start
        return batch

    def take_waited(self) -> float:
        """Returns the seconds waited for batches, and counts from zero again."""
        waited, self.last.waited = self.last.waited, 0.0
        return waited

    def begin_steps(self) -> int:
        """Returns how many steps this call of the train function takes."""
        if self.steps_to_skip:
            self.steps_to_skip -= 1
            return 0
        self.last.waited, self.last.steps = 0.0, min(self.steps_per_call, self.steps_left)
        self.steps_to_skip = self.last.steps - 1
        return self.last.steps

    def enter(self, epoch: int) -> None:
        if self.step.enter(epoch):
            self.compile_training()

    def skip_epoch(self, steps: int) -> None:
        """Has `fit()` go straight on to the validation of an epoch of this many steps."""
        self.steps_to_skip = steps

    def last_learning_rate(self) -> float:
        optimizer = keras_optimizers.parts(self.optimizer)[0]
        schedule = keras_optimizers.schedule_of(optimizer)
        if not isinstance(schedule, keras.optimizers.schedules.LearningRateSchedule):
            return float(keras.ops.convert_to_numpy(optimizer.learning_rate))
        updates = int(self.copy_of(keras_optimizers.step_counter(optimizer)))
        return float(schedule(max(updates - 1, 0)))

    def fit(self, x: Any = None, *args: Any, batch_norm_batches: Any = None, **kwargs: Any) -> Any:
        """`x` may be `ResidentSteps`, and `validation_data` may be `DeviceBatches`.

        BatchNorm statistics are re-estimated from `batch_norm_batches` before each validation.
        """
        self._batch_norm_batches, steps_per_call = batch_norm_batches, self.steps_per_call
        if isinstance(x, ResidentSteps):
            self.resident, self.steps_per_call, x = x, x.steps_per_call, self.placeholder_data()
        if isinstance(validation := kwargs.get("validation_data"), DeviceBatches):
            self._validation, kwargs["validation_data"] = validation, self.placeholder_data()
        try:
            with keras_optimizers.not_finalizing(self.optimizer):
                return super().fit(x, *args, **kwargs)
        finally:
            self._batch_norm_batches = self.resident = self._validation = None
            self._resumed_metrics = False
            self.steps_to_skip, self.steps_left, self.steps_per_call = 0, 1, steps_per_call

    def evaluated(
        self, logs: dict[str, Tensor], examples: ExampleOutputs | None
    ) -> dict[str, Tensor]:
        if self.on_evaluated:
            self.on_evaluated(keras.tree.map_structure(np.asarray, examples))
        return logs

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """Evaluates the weights that get saved."""
        with self.averaged():
            if self._batch_norm_batches is not None and self.step.batch_norms:
                self._estimate_batch_norm(self._batch_norm_batches)
            return self.evaluate_as_it_is(*args, **kwargs)

    def evaluate_as_it_is(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        """`x` may be `DeviceBatches`."""
        on_devices = self._validation if keras_internals.is_fit_validating(kwargs) else x
        before = self.source
        if isinstance(on_devices, DeviceBatches):
            self.source, x = iter(on_devices), self.placeholder_data()
        try:
            with self.keeping_metrics():
                return super().evaluate(x, *args, **kwargs)
        finally:
            self.source = before

    def keeping_metrics(self) -> contextlib.AbstractContextManager[None]:
        """Puts the running metrics back afterwards."""
        return self._keeping(self.metrics_variables)

    def keeping_learning_rate(self) -> contextlib.AbstractContextManager[None]:
        parts = keras_optimizers.parts(self.optimizer)
        return self._keeping(
            [p.learning_rate for p in parts if not keras_optimizers.schedule_of(p)]
        )

    @contextlib.contextmanager
    def _keeping(self, variables: list[keras.Variable]) -> Iterator[None]:
        self.sync()
        values = [self.copy_of(variable) for variable in variables]
        try:
            yield
        finally:
            self.sync()
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Temporarily swaps the weights with their moving averages, if there are any."""

        def swap() -> None:
            self.sync()
            for weight, average in self.step.updater.averages:
                live = self.read(weight)
                weight.assign(self.read(average))
                average.assign(live)
            self._averaged = not self._averaged

        if self._averaged:  # A callback may evaluate.
            yield
            return
        swap()
        try:
            yield
        finally:
            swap()

    def read(self, variable: keras.Variable) -> Tensor:
        """Returns a variable's value as a tensor that later assignments leave alone."""
        return variable.value

    def copy_of(self, variable: keras.Variable) -> np.ndarray:
        return np.asarray(self.read(variable)).copy()

    def _estimate_batch_norm(self, dataset: Any) -> None:
        # One batch at a time is waited for, and a batch that overflowed is left out.
        batches = [
            {index: np.asarray(value) for index, value in statistics.items()}
            for statistics in self.batch_statistics(dataset)
        ]
        batches = [b for b in batches if all(np.isfinite(value).all() for value in b.values())]
        for index in self.step.momenta if batches else ():
            self.step.variables[index].assign(np.mean([b[index] for b in batches], axis=0))

    def snapshot(self) -> dict[str, np.ndarray]:
        """Returns a copy of every variable that the next step depends on."""
        self.sync()
        return {name: self.copy_of(variable) for name, variable in self._named().items()}

    def restore(self, arrays: dict[str, np.ndarray], steps_into_epoch: int) -> None:
        """Undoes `snapshot`, which was taken `steps_into_epoch` steps into an epoch."""
        named, migrated = self._named(), self.step.objective.migrated
        arrays = {
            name: migrated(value) if name.startswith("metrics/") else value
            for name, value in arrays.items()
            if not name.startswith("callbacks/")
        }
        if not steps_into_epoch:  # Running metrics start afresh, so they may have changed.
            named, arrays = (
                {name: value for name, value in group.items() if not name.startswith("metrics/")}
                for group in (named, arrays)
            )
        for name in sorted(named.keys() | arrays.keys()):
            shapes = [tuple(group[name].shape) for group in (named, arrays) if name in group]
            if len(shapes) < 2 or shapes[0] != shapes[1]:
                raise UsageError(
                    f"The checkpoint does not fit this run's {name.split('/')[0]} (at {name}). "
                    "Resume with the same model and metrics, or start again with --fresh."
                )
        for name, variable in named.items():
            variable.assign(arrays[name].astype(variable.dtype))
        self.steps_to_skip = steps_into_epoch
        self._resumed_metrics = steps_into_epoch > 0

    def _named(self) -> dict[str, keras.Variable]:
        groups = {**self.step.updater.groups, "metrics": self.metrics_variables}
        return {f"{g}/{i}": v for g, variables in groups.items() for i, v in enumerate(variables)}
