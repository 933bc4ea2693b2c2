"""kcv_train's pipeline and runner, and the bare `fit()` that the runner is compared with."""

import pathlib
import sys
import tempfile
from typing import Any

import kcv_train
from contenders import BATCH_SIZE, CLASSES, LEARNING_RATE, MOMENTUM, SIDE, SMOOTHING, Tick, drain
from kcv_train import recipe
from kcv_train.runtime import backend


def batches(
    data: pathlib.Path, batch_size: int = BATCH_SIZE, deferred: bool = False, **settings: Any
) -> Any:
    """The ImageNet recipe's training batches, unless `settings` change them."""
    from kcv_train.data.pipeline.batches import Pipeline
    from kcv_train.data.splits.opening import open_split

    config = recipe.find("imagenet").config
    config = config.replace(data=data, validation_data=data, image_size=SIDE, **settings)
    return Pipeline(open_split(config, "train"), config, batch_size).training(deferred=deferred)


def pipeline(tick: Tick, on_jax: bool = False, **settings: Any) -> None:
    if on_jax:
        set_up_as_command("jax")
    drain(batches(**settings), tick)


def runner(
    tick: Tick, data: pathlib.Path, model_name: str, side: int, batch_size: int, precision: str
) -> None:
    """A whole run as the command makes it: reading, augmenting, stepping and all its callbacks."""
    with tempfile.TemporaryDirectory(dir=data.parent) as folder:
        kcv_train.train(
            recipe="imagenet",
            data=data,
            model_name=model_name,
            image_size=side,
            batch_size=batch_size,
            initial_learning_rate=LEARNING_RATE,
            precision=precision,
            checkpoint_every_minutes=0,  # The clock runs on while the process is suspended.
            run_dir=folder,
            callbacks=[_ticking(tick, batch_size)],
        )


def bare_fit(
    tick: Tick,
    data: pathlib.Path,
    model_name: str,
    side: int,
    batch_size: int,
    precision: str,
    fused: bool = False,
) -> None:
    """Keras's own `compile()` and `fit()`, on the same network and one batch that never changes.

    With `fused` it gets the runner's BatchNorm kernel, which leaves only the runner's overhead.
    """
    callback = _ticking(tick, batch_size)
    import keras
    import tensorflow as tf

    from kcv_train.models import registry
    from kcv_train.training.engine import layer_overrides

    keras.config.set_dtype_policy(precision)
    images = tf.random.uniform((batch_size, side, side, 3), 0, 255)
    constant = tf.data.Dataset.from_tensors((images, tf.eye(batch_size, CLASSES))).repeat()
    model = registry.build(model_name, CLASSES, (side, side), {})
    loss = keras.losses.CategoricalCrossentropy(label_smoothing=SMOOTHING)
    model.compile(keras.optimizers.SGD(LEARNING_RATE, MOMENTUM), loss, metrics=["accuracy"])
    with layer_overrides.fused(model.layers if fused else []):
        model.fit(constant, steps_per_epoch=10**6, callbacks=[callback], shuffle=False, verbose=0)


def set_up_as_command(name: str | None = None) -> None:
    """Gives this process the kernels that the command gets. Call it before Keras is imported."""
    if "tensorflow" in sys.modules:
        raise RuntimeError("TensorFlow has already chosen its kernels.")
    backend.owns_process = True
    backend.select(kcv_train.Config(backend=name), training=True)


def _ticking(tick: Tick, batch_size: int) -> Any:
    set_up_as_command()
    import keras

    class Ticking(keras.callbacks.Callback):
        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            tick(batch_size)

    return Ticking()
