"""Runs the step on TensorFlow, under any strategy."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kcv_train._compat.keras_internals import all_layers
from kcv_train._compat.tensorflow_internals import sums_in_fixed_order
from kcv_train.errors import UsageError
from kcv_train.training.engine import layer_overrides, resident
from kcv_train.training.engine.objective import ExampleOutputs
from kcv_train.training.engine.pure import Tensor
from kcv_train.training.engine.resident import BatchSpec, Columns, DeviceBatches, MakeBatch, Read
from kcv_train.training.engine.step import Batch, augmented
from kcv_train.training.engine.trainer import BaseTrainer


def _differentiate(function: Callable[..., Any], weights: list[Tensor]) -> tuple[Any, list[Tensor]]:
    with tf.GradientTape() as tape:
        tape.watch(weights)
        loss, extra = function(weights)
    gradients = tape.gradient(loss, weights, unconnected_gradients="zero")
    return extra, [tf.convert_to_tensor(gradient) for gradient in gradients]


def _gathered(images: Tensor) -> Tensor:
    return tf.distribute.get_replica_context().all_gather(images, 0)


def _joined(per_replica: Sequence[ExampleOutputs]) -> ExampleOutputs:
    if len(per_replica) == 1:
        return per_replica[0]
    return tf.nest.map_structure(lambda *column: tf.concat(column, 0), *per_replica)


class TensorFlowTrainer(BaseTrainer):
    """Each replica's passes and update are compiled on their own, with the all-reduce between.

    Keras compiles a whole step or nothing, and under Mirrored that means nothing. Metrics are
    updated once, from the outputs of all replicas.
    """

    def compile_validation(self) -> None:
        self._validate = self._compiled(self.step.validate)
        self._test_graph = self._graph(self._test)
        # Without XLA, a GPU cannot gather uint8, so each step would copy all images to the host.
        self._look_up = tf.function(resident.look_up, jit_compile=True, autograph=False)
        self._batch_function = functools.cache(
            lambda make: self._graph(functools.partial(self._make_batch_on_replicas, make))
        )

    def compile_training(self) -> None:
        self._gradients = self._compiled(functools.partial(self.step.gradients, _differentiate))
        self._update = self._compiled(self.step.update)
        self._statistics = self._compiled(self.step.batch_statistics)
        self.train_graph = self._graph(self._train)
        self._statistics_graph = self._graph(self._statistics_of)
        self._on_resident = functools.cache(
            lambda steps, make: self._graph(functools.partial(steps, make))
        )

    def _graph(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function if self.network.run_eagerly else tf.function(function, autograph=False)

    @property
    def distribute_strategy(self) -> tf.distribute.Strategy:
        return self.devices.strategy

    def read(self, variable: keras.Variable) -> Tensor:
        return tf.convert_to_tensor(variable.value)

    def make_train_function(self, force: bool = False) -> None:
        resumed = self.step.objective.results()
        on_cpu = self.devices.facts.kind == "cpu"

        def train_function(iterator: Iterator[Batch]) -> dict[str, Tensor]:
            logs = resumed
            for call in self._calls(self.begin_steps(), iterator):
                with sums_in_fixed_order() if on_cpu else contextlib.nullcontext():
                    logs, self.last.health = call()
            return logs

        self.train_function = train_function

    def _calls(self, count: int, iterator: Iterator[Batch]) -> Iterator[Callable[[], Any]]:
        """Yields the calls that take the next `count` steps."""
        if not (count and (data := self.resident)):
            for _ in range(count):
                yield functools.partial(self.train_graph, self.next_batch(iterator))
            return
        make, specs = data.take(count)
        if data.in_loop:
            steps = self._on_resident(self._resident_steps, make)
            yield functools.partial(steps, data.cached, data.stacked(specs), tf.constant(count))
        else:
            step = self._on_resident(self._resident_step, make)
            yield from (functools.partial(step, data.cached, spec) for spec in specs)

    def make_test_function(self, force: bool = False) -> None:
        self.test_function = lambda iterator: self.evaluated(
            *self._test_graph(self.next_batch(iterator))
        )

    def require_on_devices(self) -> None:
        extended = self.distribute_strategy.extended
        if not all(extended.variable_created_in_scope(v.value) for v in self.network.weights):
            raise UsageError("Build the model and its Trainer in the same auto_distribute() block.")

    def placeholder_data(self) -> Any:
        return tf.data.Dataset.from_tensors(tf.zeros(self.devices.plan.replicas)).repeat()

    def to_devices(self, data: Any, of_all_hosts: bool) -> Batch:
        rows, replicas = len(keras.tree.flatten(data)[0]), self.devices.plan.replicas
        ends = [-(-rows * replica // replicas) for replica in range(replicas + 1)]

        def part(replica: int) -> Batch:
            count = ends[replica + 1] - ends[replica]
            taken = slice(ends[replica], ends[replica + 1]) if count else slice(1)
            own = keras.tree.map_structure(lambda x: tf.convert_to_tensor(x[taken]), data)
            fraction = np.full(max(count, 1), count * replicas / rows, np.float32)
            return own, tf.ones(count), tf.convert_to_tensor(fraction)

        if replicas == 1:
            return part(0)
        return self.distribute_strategy.experimental_distribute_values_from_function(
            lambda context: part(context.replica_id_in_sync_group)
        )

    def cache_on_devices(self, count: int, read: Read) -> Columns:
        replicas, strategy = self.devices.plan.replicas, self.distribute_strategy
        per_device = -(-count // replicas)

        def part(replica: int) -> Columns:
            columns = read(replica * per_device, per_device)
            with tf.device(strategy.extended.worker_devices[replica] if replicas > 1 else None):
                return tf.nest.map_structure(tf.identity, columns)

        if replicas == 1:
            return part(0)
        return strategy.experimental_distribute_values_from_function(
            lambda context: part(context.replica_id_in_sync_group)
        )

    def resident_batch(self, cached: Columns, make: MakeBatch, spec: BatchSpec) -> Batch:
        return self._batch_function(make)(cached, spec)

    def to_host(self, batch: Batch) -> Batch:
        parts = self.distribute_strategy.experimental_local_results(batch)
        return tf.nest.map_structure(lambda *column: np.concatenate(column), *parts)

    def batch_statistics(self, batches: Any) -> Iterator[dict[int, Tensor]]:
        if not isinstance(batches, DeviceBatches):
            batches = self.distribute_strategy.experimental_distribute_dataset(batches)
        for batch in batches:
            yield self._statistics_graph(batch[0])

    def trial_step(self, batch: Batch, training: bool) -> None:
        @tf.function(autograph=False)
        def passes(batch: Batch) -> Any:
            work = self._gradients if training else self._validate
            with self._layer_overrides(alone=True), self.step.freezing():
                return work(self._values(), batch)

        strategy = self.distribute_strategy
        first = strategy.extended.worker_devices[0] if self.devices.plan.replicas > 1 else None
        with tf.device(first) if first else contextlib.nullcontext():
            for result in tf.nest.flatten(passes(batch)):
                result.numpy()

    def _compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        plan = self.devices.plan
        if not plan.xla or plan.strategy == "tpu":  # TPUStrategy compiles all that it runs.
            return function
        return tf.function(function, jit_compile=True, autograph=False)

    def _make_batch(self, make: MakeBatch, part: Columns, spec: BatchSpec) -> Batch:
        """Runs on a replica. Each looks for all of the batch in its part, and all get the sum."""
        spec, replicas = (
            tf.nest.map_structure(tf.convert_to_tensor, spec),
            self.devices.plan.replicas,
        )
        if replicas == 1:
            return self._compiled(make)(self._look_up(part, 0, spec.positions), spec.key, None)
        replica = tf.cast(tf.distribute.get_replica_context().replica_id_in_sync_group, tf.int32)
        first, rows = replica * resident.size_of(part), spec.positions.shape[0] // replicas
        columns = {}
        for name, found in self._look_up(part, first, spec.positions).items():
            summable = tf.cast(found, tf.float16) if found.dtype == tf.uint8 else found
            columns[name] = tf.cast(self._sum(summable), found.dtype)
        return self._compiled(make)(columns, spec.key, replica * rows + tf.range(rows))

    def _make_batch_on_replicas(self, make: MakeBatch, cached: Columns, spec: BatchSpec) -> Batch:
        made = tf.autograph.experimental.do_not_convert(
            lambda *given: self._make_batch(make, *given)
        )
        return self.distribute_strategy.run(made, (cached, spec))

    def _resident_step(self, make: MakeBatch, cached: Columns, spec: BatchSpec) -> tuple[Any, Any]:
        return self._train(self._make_batch_on_replicas(make, cached, spec))

    def _resident_steps(
        self, make: MakeBatch, cached: Columns, specs: BatchSpec, count: Tensor
    ) -> tuple[Any, Any]:
        def one(index: Tensor, _: Any) -> tuple[Tensor, Any]:
            spec = tf.nest.map_structure(lambda rows: tf.gather(rows, index), specs)
            return index + 1, self._resident_step(make, cached, spec)[1]

        start = 0, resident.NO_HEALTH
        _, health = tf.while_loop(lambda index, _: index < count, one, start, parallel_iterations=1)
        return self.step.objective.results(), health

    def _train(self, batch: Batch) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        def on_replica(batch: Batch) -> tuple[ExampleOutputs, dict[str, Tensor]]:
            values = self._values()
            # Replicas hold one seed state but must not drop the same units.
            replica = tf.distribute.get_replica_context().replica_id_in_sync_group
            offsets = {i: tf.cast([replica, 0], values[i].dtype) for i in self.step.seeds}
            own = [v + offsets[i] if i in offsets else v for i, v in enumerate(values)]
            several = self.devices.plan.replicas > 1
            batch = augmented(batch, self._compiled, _gathered if several else None)
            if teacher := self.teacher:
                batch = self._compiled(teacher.apply)(
                    list(map(self.read, teacher.variables)), batch
                )
            part, counters, examples = self._gradients(own, batch)
            counters = {i: v - offsets[i] if i in offsets else v for i, v in counters.items()}
            health, after = self._update(values, self._sum(part), counters)
            for variable, value in zip(self.step.variables, after, strict=True):
                variable.assign(value)
            return examples._replace(
                mask=examples.mask * tf.cast(health["finite"], tf.float32)
            ), health

        results = self._on_replicas(on_replica, batch)
        examples, health = zip(*results, strict=True)
        return self.step.objective.measure(_joined(examples)), health[0]

    def _test(self, batch: Batch) -> tuple[dict[str, Tensor], ExampleOutputs | None]:
        examples = _joined(self._on_replicas(lambda b: self._validate(self._values(), b), batch))
        return self.step.objective.measure(examples), self.step.objective.for_callbacks(examples)

    def _statistics_of(self, images: Tensor) -> dict[int, Tensor]:
        def on_replica(images: Tensor) -> dict[int, Tensor]:
            return self._sum(self._statistics(self._values(), images))

        return self._on_replicas(on_replica, images)[0]

    def _values(self) -> list[Tensor]:
        return [self.read(variable) for variable in self.step.variables]

    def _sum(self, part: Any) -> Any:
        if self.devices.plan.replicas == 1:
            return part
        return tf.distribute.get_replica_context().all_reduce("SUM", part)

    def _on_replicas(self, function: Callable[[Any], Any], argument: Any) -> tuple[Any, ...]:
        strategy = self.distribute_strategy
        with self._layer_overrides(), self.step.freezing():
            results = strategy.run(tf.autograph.experimental.do_not_convert(function), (argument,))
        return strategy.experimental_local_results(results)

    def _layer_overrides(self, alone: bool = False) -> contextlib.AbstractContextManager[None]:
        if self.sync_batch_norm and self.devices.plan.replicas > 1 and not alone:
            return layer_overrides.synchronized(self.step.batch_norms)
        by_op = self.devices.facts.kind == "cpu" and not self.devices.plan.xla
        return layer_overrides.fused(all_layers(self.network) if by_op else [])
