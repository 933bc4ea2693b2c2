"""Programs written against release 0.1.0, in its public names only.

`make_fixtures.py` ran them with that release. The tests repeat them on what they stored.
"""

import dataclasses
import inspect
import signal

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

import kcv_train

SMALL = dict(image_size=16, batch_size=8, precision="float32", seed=1)


def finished(**changes):
    """A named model on class folders, with a held-out part."""
    settings = dict(
        data="photos",
        validation_fraction=0.3,
        model_name="SmallNet",
        model_kwargs={"width": 4},
        epochs=2,
        initial_learning_rate=0.05,
        keep_checkpoints=2,
        run_dir="finished",
    )
    return kcv_train.train(**{**SMALL, **settings, **changes})


class StepCounter(keras.callbacks.Callback):
    """Counts steps across resumes, and presses Ctrl-C after one of them."""

    def __init__(self, stop_after=None):
        super().__init__()
        self.stop_after, self.steps = stop_after, 0

    def get_state(self):
        return {"steps": self.steps}

    def set_state(self, state):
        self.steps = state["steps"]

    def on_train_batch_end(self, batch, logs=None):
        self.steps += 1
        if self.steps == self.stop_after:
            signal.raise_signal(signal.SIGINT)


def _convnet(shape, classes):
    return keras.Sequential(
        [
            keras.Input(shape),
            layers.Rescaling(1 / 255),
            layers.Conv2D(6, 3, strides=2, use_bias=False),
            layers.BatchNormalization(momentum=0.9),
            layers.Activation("silu"),
            layers.GlobalAveragePooling2D(),
            layers.Dropout(0.2),
            layers.Dense(classes),
        ]
    )


def stopped(counter, **changes):
    """Every kind of state, on a CSV list. An epoch has six steps and an update takes four."""
    settings = dict(
        data="photos.csv",
        model=_convnet,
        epochs=3,
        optimizer="adamw",
        weight_decay=0.01,
        learning_rate_schedule="ReduceOnPlateau",
        ema_decay=0.9,
        gradient_accumulation_steps=4,
        keep_checkpoints=2,
        run_dir="stopped",
    )
    return kcv_train.train(callbacks=[counter], **{**SMALL, **settings, **changes})


def _transformer(shape, classes):
    def ours(name):
        return keras.saving.get_registered_object(f"kcv_train>{name}")

    images = keras.Input(shape)
    x = layers.Conv2D(8, 4, 4)(layers.Rescaling(1 / 255)(images))
    x = ours("Tokens")((4, 4), True)(x)
    attended = ours("Attention")(2)(layers.Dense(24)(x))
    x = layers.Add()([x, ours("LayerScale")()(attended)])
    return keras.Model(images, layers.Dense(classes)(ours("TokenPooling")("both")(x)))


def transformer():
    """Our four transformer layers in mixed precision, on a pack."""
    settings = {**SMALL, "precision": "mixed_bfloat16", "optimizer": "adam", "report": False}
    return kcv_train.train(data="pack", model=_transformer, epochs=1, run_dir="vit", **settings)


def task_arguments():
    """Ten steps, so that the last epoch is short."""
    x = np.random.default_rng(0).normal(size=(24, 3)).astype("float32")
    pairs = tf.data.Dataset.from_tensor_slices({"x": x, "y": x @ np.float32([[1], [-2], [0.5]])})

    def model():
        inputs = keras.Input((3,), name="x")
        return keras.Model(inputs, layers.Dense(1)(inputs))

    return dict(
        model=model,
        losses={
            "squares": lambda batch, output: ops.square(output - batch["y"]),
            "size": (lambda batch, output: ops.abs(output), lambda step: 1 / (1 + step)),
        },
        metrics={"error": lambda batch, output: ops.abs(output - batch["y"])},
        data=pairs.batch(8),
        evaluation={"all": pairs.batch(8)},
        steps=10,
        steps_per_epoch=4,
        learning_rate=0.1,
    )


def multi_loss(**changes):
    settings = dict(precision="float32", keep_checkpoints=2, run_dir="multi_loss")
    return kcv_train.train_task(**{**task_arguments(), **settings, **changes})


def weights_of(run):
    return np.concatenate([weight.ravel() for weight in run.model.get_weights()]).tolist()


def probabilities(model):
    """What `predict` says of the first class's photos, in the model's order of classes."""
    ordered = (
        sorted(prediction.top, key=lambda guess: guess.index)
        for prediction in kcv_train.predict(model, "photos/blue")
    )
    return [[guess.probability for guess in guesses] for guesses in ordered]


def attributes(result):
    names = {*dir(result), *(field.name for field in dataclasses.fields(result))}
    return sorted(name for name in names if not name.startswith("_"))


def signatures():
    """Returns each public function's and class's parameters, as [name, kind, default]."""
    found = {}
    for module in (kcv_train, kcv_train.data, kcv_train.layers, kcv_train.schedules):
        for name in module.__all__:
            value, key = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.ismodule(value) or name.endswith("Error"):
                found[key] = []
                continue
            function = value.__init__ if inspect.isclass(value) else value
            found[key] = [
                [
                    each.name,
                    each.kind.name,
                    None if each.default is each.empty else f"{each.default!r}",
                ]
                for each in inspect.signature(function).parameters.values()
            ]
    return found
