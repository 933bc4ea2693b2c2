"""Runs the step on TensorFlow, under any strategy."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from kcv_train._compat.tensorflow_internals import sums_in_fixed_order
from kcv_train.runtime.devices import Devices
from kcv_train.training.engine import batch_norm
from kcv_train.training.engine.objective import ExampleOutputs
from kcv_train.training.engine.pure import Tensor
from kcv_train.training.engine.step import Batch, Step, augmented
from kcv_train.training.engine.trainer import Trainer


def _differentiate(function: Callable[..., Any], weights: list[Tensor]) -> tuple[Any, list[Tensor]]:
    with tf.GradientTape() as tape:
        tape.watch(weights)
        loss, extra = function(weights)
    gradients = tape.gradient(loss, weights, unconnected_gradients="zero")
    return extra, [tf.convert_to_tensor(gradient) for gradient in gradients]


def _gathered(images: Tensor) -> Tensor:
    return tf.distribute.get_replica_context().all_gather(images, 0)


def _joined(per_replica: Sequence[ExampleOutputs]) -> ExampleOutputs:
    return tf.nest.map_structure(lambda *column: tf.concat(column, 0), *per_replica)


class TensorFlowTrainer(Trainer):
    """Each replica's passes and update are compiled on their own, with the all-reduce between.

    Keras compiles a whole step or nothing, and under Mirrored that means nothing. Make this
    outside the strategy's scope: metrics are kept once, from the outputs of all replicas.
    """

    def __init__(
        self, network: keras.Model, step: Step, devices: Devices, sync_batch_norm: bool
    ) -> None:
        super().__init__(network, step, devices)
        self._sync_batch_norm = sync_batch_norm and devices.plan.replicas > 1
        self._validate = self._compiled(step.validate)
        self._test_graph = tf.function(self._test, autograph=False)
        self.compile_training()

    def compile_training(self) -> None:
        self._gradients = self._compiled(functools.partial(self.step.gradients, _differentiate))
        self._update = self._compiled(self.step.update)
        self._statistics = self._compiled(self.step.batch_statistics)
        self.train_graph = tf.function(self._train, autograph=False)
        self._statistics_graph = tf.function(self._statistics_of, autograph=False)

    @property
    def distribute_strategy(self) -> tf.distribute.Strategy:
        return self.devices.strategy

    def read(self, variable: keras.Variable) -> Tensor:
        return tf.convert_to_tensor(variable.value)

    def make_train_function(self, force: bool = False) -> None:
        resumed = self.step.objective.results()
        on_cpu = self.devices.facts.kind == "cpu"

        def train_function(iterator: Iterator[Batch]) -> dict[str, Tensor]:
            if self.steps_to_skip:
                self.steps_to_skip -= 1
                return resumed
            batch = self.next_batch(iterator)
            with sums_in_fixed_order() if on_cpu else contextlib.nullcontext():
                logs, self.last.health = self.train_graph(batch)
            return logs

        self.train_function = train_function

    def make_test_function(self, force: bool = False) -> None:
        self.test_function = lambda iterator: self.evaluated(
            *self._test_graph(self.next_batch(iterator))
        )

    def batch_statistics(self, dataset: tf.data.Dataset) -> Iterator[dict[int, Tensor]]:
        for batch in self.distribute_strategy.experimental_distribute_dataset(dataset):
            yield self._statistics_graph(batch[0])

    def trial_step(self, batch: Batch, training: bool) -> None:
        @tf.function(autograph=False)
        def passes(batch: Batch) -> Any:
            work = self._gradients if training else self._validate
            with self._batch_norms(alone=True), self.step.freezing():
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
        return self.step.objective.measure(_joined([examples for examples, _ in results])), results[
            0
        ][1]

    def _test(self, batch: Batch) -> tuple[dict[str, Tensor], ExampleOutputs]:
        examples = _joined(self._on_replicas(lambda b: self._validate(self._values(), b), batch))
        return self.step.objective.measure(examples), examples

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
        with self._batch_norms(), self.step.freezing():
            results = strategy.run(tf.autograph.experimental.do_not_convert(function), (argument,))
        return strategy.experimental_local_results(results)

    def _batch_norms(self, alone: bool = False) -> contextlib.AbstractContextManager[None]:
        if self._sync_batch_norm and not alone:
            return batch_norm.synchronized(self.step.batch_norms)
        by_op = self.devices.facts.kind == "cpu" and not self.devices.plan.xla
        return batch_norm.fused(self.step.batch_norms if by_op else [])
