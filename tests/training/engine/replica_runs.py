"""Trains one model on 1, 2 and 4 simulated devices and prints how far the results differ.

Run as a program, because the devices must be made before the backend starts.
Arguments: a JSON list of settings, one entry per comparison.
"""

import dataclasses
import gc
import json
import sys

import keras
import numpy as np
import tensorflow as tf
import tiny_train
from support.plans import plan_of

from kcv_train import Config
from kcv_train.augment.draws import Deferred, Mixes
from kcv_train.models import registry
from kcv_train.runtime import backend, devices, hardware
from kcv_train.training.engine.assembly import build_trainer
from kcv_train.training.workloads.classification.class_objective import ClassificationObjective

RNG = np.random.default_rng(0)
LABELS = np.eye(3, dtype="float32")[RNG.integers(0, 3, 32)]
IMAGES = (RNG.integers(0, 156, (32, 12, 12, 3)) + 100 * LABELS[:, None, None]).astype("float32")
ON_JAX = keras.backend.backend() == "jax"


def some_devices(config, count):
    found = devices.find(config, 1)
    facts = dataclasses.replace(found.facts, count=count)
    plan = hardware.choose(facts, config)
    strategy, distribution = tf.distribute.get_strategy(), None
    if count > 1 and ON_JAX:
        chosen = keras.distribution.list_devices()[:count]
        distribution = keras.distribution.DataParallel(devices=chosen, auto_shard_dataset=False)
    elif count > 1:
        chosen = tf.config.list_logical_devices("CPU")[:count]
        strategy = tf.distribute.MirroredStrategy(chosen, tf.distribute.ReductionToOneDevice())
    return devices.Devices(facts, plan, strategy, distribution)


def dataset(images, weights):
    return tf.data.Dataset.from_tensor_slices((images, LABELS, weights)).batch(8, True)


def deferred(batches):
    """Leaves flips and MixUp to the step. Most partners are on another device."""
    mixes = Mixes(np.int32([5, 7, 4, 6, 1, 0, 3, 2]), [[0, 0, 12, 12]] * 8, [0.4] * 8)
    drawn = {"flip": np.arange(8) % 3 == 0, "mixes": Mixes(*map(tf.constant, mixes))}
    return batches.map(lambda images, *rest: (Deferred(tf.cast(images, tf.uint8), drawn), *rest))


def compiled_calls(trainer):
    """Counts the XLA calls in TensorFlow's step that hold a convolution's backward pass."""
    graph = trainer.train_graph._list_all_concrete_functions()[0].graph.as_graph_def()
    backward = {
        function.signature.name
        for function in graph.library.function
        if any(node.op == "Conv2DBackpropFilter" for node in function.node_def)
    }
    return sum(
        node.attr["_XlaMustCompile"].b and node.attr["f"].func.name in backward
        for node in graph.node
        if node.op.endswith("PartitionedCall")
    )


def run(count, overflow=False, **settings):
    config = Config(**{"precision": "float32", "epochs": 2, **settings})
    hardware = some_devices(config, count)
    weights = np.ones(32, "float32")
    if overflow:
        weights[15] = 1e4  # The last replica's gradient in the second step is beyond float16.
    with hardware.in_effect():
        keras.utils.set_random_seed(0)
        with hardware.strategy.scope(), backend.quick_initializers():
            network = registry.build("Tiny", 3, (12, 12), config.model_kwargs)
        start = np.concatenate([w.ravel() for w in network.get_weights()])
        objective = ClassificationObjective(3, False, 0.1)
        trainer = build_trainer(config, network, objective, hardware, plan_of(config, 8, 0.1, 4))
        mask = (np.arange(32) < 3).astype("float32")  # Fewer images than devices.
        batches = dataset(IMAGES, weights)
        if config.auto_batch_size:  # On several devices too, a trial step must change nothing.
            trainer.trial_step((IMAGES[:3], LABELS[:3], weights[:3]), training=count > 2)
        history = trainer.fit(
            deferred(batches) if config.augment_on == "device" else batches,
            epochs=2,
            validation_data=dataset(IMAGES, mask).take(1),
            batch_norm_batches=dataset(IMAGES, weights).take(2) if config.ema_decay else None,
            shuffle=False,
            verbose=0,
        ).history
        copies = [
            [np.array(copy) for copy in hardware.strategy.experimental_local_results(v.value)]
            for v in ([] if ON_JAX else network.variables)
        ]
        return {
            "moved": np.concatenate([w.ravel() for w in network.get_weights()]) - start,
            "losses": np.array(history["loss"] + history["val_loss"]),
            "skipped": int(trainer.last.health["skipped"]),
            "scale": float(trainer.snapshot()["guard/0"]),
            "copies_agree": all(np.array_equal(c[0], other) for c in copies for other in c),
            "compiled_calls": None if ON_JAX else compiled_calls(trainer),
        }


def compare(counts=(2, 4), **settings):
    one = run(1, **settings)
    for count in counts:
        many = run(count, **settings)
        moved, losses = many.pop("moved"), many.pop("losses")
        yield {
            "devices": count,
            "weights": float(np.linalg.norm(moved - one["moved"]) / np.linalg.norm(one["moved"])),
            "losses": float(np.abs(losses - one["losses"]).max()),
            **many,
        }


if __name__ == "__main__":
    gc.set_threshold(100_000)
    devices.prepare(Config(virtual_devices=4))
    tiny_train.add_tiny_model()
    print(json.dumps([list(compare(**settings)) for settings in json.loads(sys.argv[1])]))
