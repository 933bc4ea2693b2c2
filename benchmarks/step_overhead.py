"""The runner's steps a second on JAX, over those of a hand-written jitted loop.

The model has the layers and so the variables of ResNet-50, with two channels and one pixel each.
Its arithmetic is negligible, so a step costs what handling its variables costs. The loop takes its
turn after each of the runner's epochs, so that both meet the same machine.

    python benchmarks/step_overhead.py [--cache none] [--loop] [--cpu_seconds]
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

os.environ["KERAS_BACKEND"] = "jax"

import jax
import keras
import numpy as np
from keras import layers

import kcv_train
from kcv_train.config import NO_AUGMENTATION
from kcv_train.training import device_feed

CONVOLUTIONS, SIDE, CLASSES, BATCH_SIZE = 53, 4, 10, 8
LEARNING_RATE, MOMENTUM = 1e-4, 0.9
STEPS_IN_LOOP = 32  # As in the runner.
Clock = Callable[[], float]


def network() -> keras.Model:
    x = images = keras.Input((SIDE, SIDE, 3))
    for index in range(CONVOLUTIONS):
        y = layers.Conv2D(2, 1 if index else SIDE, use_bias=False)(x)
        y = layers.ReLU()(layers.BatchNormalization()(y))
        x = x + y if index else y
    x = layers.GlobalAveragePooling2D()(x)
    return keras.Model(images, layers.Dense(CLASSES, "softmax")(x))


def hand_written(
    images: np.ndarray, labels: np.ndarray, clock: Clock, in_loop: bool
) -> Callable[[], float]:
    """Returns a function that trains for an epoch, and gives its steps a second."""
    model = network()

    def loss_of(weights: Any, statistics: Any, x: Any, y: Any) -> Any:
        outputs, statistics = model.stateless_call(weights, statistics, x, training=True)
        return keras.losses.sparse_categorical_crossentropy(y, outputs).mean(), statistics

    @jax.jit(donate_argnums=0)
    def step(state: Any, data: Any, rows: Any) -> Any:
        weights, statistics, velocities = state
        batch = data[0][rows].astype("float32"), data[1][rows]
        with_gradients = jax.value_and_grad(loss_of, has_aux=True)
        (loss, statistics), gradients = with_gradients(weights, statistics, *batch)
        velocities = jax.tree.map(lambda v, g: MOMENTUM * v + g, velocities, gradients)
        weights = jax.tree.map(lambda w, v: w - LEARNING_RATE * v, weights, velocities)
        return (weights, statistics, velocities), loss

    @jax.jit(donate_argnums=0)
    def steps(state: Any, data: Any, batches: Any) -> Any:
        return jax.lax.scan(lambda state, rows: step(state, data, rows), state, batches)

    weights = [variable.value for variable in model.trainable_variables]
    others = [variable.value for variable in model.non_trainable_variables]
    state = weights, others, jax.tree.map(jax.numpy.zeros_like, weights)
    data, rng = jax.device_put((images, labels)), np.random.default_rng(0)

    def epoch() -> float:
        nonlocal state
        order = rng.permutation(len(images)).astype("int32").reshape(-1, BATCH_SIZE)
        calls = order.reshape(-1, STEPS_IN_LOOP, BATCH_SIZE) if in_loop else order
        start = clock()
        for rows in calls:
            state, _ = (steps if in_loop else step)(state, data, rows)
        jax.block_until_ready(state)
        return len(order) / (clock() - start)

    return epoch


class Turns(keras.callbacks.Callback):
    """Times each epoch's steps, up to the start of its validation, and then runs the loop."""

    def __init__(self, loop: Callable[[], float], clock: Clock) -> None:
        super().__init__()
        self._loop, self._clock = loop, clock
        self.speeds: list[tuple[float, float]] = []

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._start = self._clock()

    def on_test_begin(self, logs: Any = None) -> None:
        ours = self.params["steps"] / (self._clock() - self._start)
        self.speeds.append((ours, self._loop()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cache", default="device", choices=["device", "none"])
    parser.add_argument("--steps", type=int, default=2048, help="In a turn; a multiple of 32.")
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--cpu_seconds", action="store_true", help="For a busy machine.")
    parser.add_argument("--loop", action="store_true", help="Both compile loops, as on a GPU.")
    options, rng = parser.parse_args(), np.random.default_rng(0)
    images = rng.integers(0, 256, (options.steps * BATCH_SIZE, SIDE, SIDE, 3), np.uint8)
    labels = rng.integers(0, CLASSES, len(images), np.int32)
    if options.loop:
        device_feed.compiles_loop = lambda devices: True
    clock = time.process_time if options.cpu_seconds else time.perf_counter
    turns = Turns(hand_written(images, labels, clock, options.loop), clock)
    off = {name: value for name, value in NO_AUGMENTATION.items() if name != "alternate_flips"}
    with tempfile.TemporaryDirectory() as folder:
        kcv_train.train(
            data=(images, labels), validation_data=(images[:80] // 2, labels[:80]), model=network(),
            image_size=SIDE, global_batch_size=BATCH_SIZE, epochs=options.turns + 1,
            optimizer="sgd", initial_learning_rate=LEARNING_RATE, momentum=MOMENTUM,
            precision="float32", strategy="single", cache=options.cache, batch_norm_batches=0,
            report=False, novelty=False, run_dir=folder, callbacks=[turns], **off,
        )  # fmt: skip
    speeds = turns.speeds[1:]  # The first turn compiles.
    ours, theirs = map(statistics.median, zip(*speeds, strict=True))
    ratios = sorted(runner / loop for runner, loop in speeds)
    print(f"Runner: {ours:.0f} steps/s. Hand-written loop: {theirs:.0f} steps/s.")
    print(f"Ratio: {statistics.median(ratios):.2f} (turns: {ratios[0]:.2f} to {ratios[-1]:.2f})")


if __name__ == "__main__":
    main()
