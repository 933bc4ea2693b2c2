"""The multi-loss API."""

import pathlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import ops
from support.callbacks import Stop
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import kcv_train
from kcv_train import UsageError
from kcv_train.errors import RunError

X = np.random.default_rng(0).normal(size=(22, 3)).astype("float32")
Y = X @ np.array([[1], [-2], [0.5]], "float32")


def pairs(rows=slice(None)):
    return tf.data.Dataset.from_tensor_slices(
        {"x": X[rows], "y": Y[rows], "name": ["n"] * len(X[rows])}
    )


def model(dropout=0.0):
    x = keras.Input((3,), name="x")
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    return keras.Model(x, layer(keras.layers.Dropout(dropout)(x)))


def task(**changes):
    return kcv_train.train_task(
        **{
            "model": model,
            "losses": lambda: {
                "squares": (lambda b, out: ops.square(out - b["y"]), lambda step: 1 / (1 + step)),
                "size": (lambda b, out: ops.mean(out), 0.5),
            },
            "metrics": {"error": lambda b, out: ops.abs(out - b["y"])},
            "data": pairs().batch(8),
            "evaluation": {"head": pairs(slice(5)).batch(4), "tail": pairs(slice(5, 22)).batch(8)},
            "steps": 10,
            "steps_per_epoch": 4,
            "learning_rate": 0.1,
            "precision": "float32",
            "report": False,
            **changes,
        }
    )


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.also_on_jax
def test_a_task_follows_gradient_descent_on_its_weighted_losses():
    def summaries(batch, out):
        return {"picture": ops.reshape(out, (1, -1, 1, 1)), "outputs": out, "top": ops.max(out)}

    run = task(optimizer="sgd", momentum=0, summaries=summaries, report=True)
    kernel = np.zeros((3, 1))
    for step in range(10):
        rows = np.arange(8 * step, 8 * step + 8) % 22
        x, y = X[rows], Y[rows]
        kernel -= 0.1 * x.T @ (2 * (x @ kernel - y) / (1 + step) + 0.5) / 8
    np.testing.assert_allclose(run.model.get_weights()[0], kernel, rtol=1e-5)
    assert run.history["step"] == [4, 8, 10]
    errors = np.abs(X @ kernel - Y)
    assert run.history["head/error"][-1] == pytest.approx(errors[:5].mean(), rel=1e-5)
    assert run.history["tail/error"][-1] == pytest.approx(errors[5:].mean(), rel=1e-5)

    served = tf.saved_model.load(f"{run.dir}/saved_model")
    np.testing.assert_allclose(served.serve(X), X @ kernel, rtol=1e-4)
    tags = {
        part: set(EventAccumulator(f"{run.dir}/tensorboard/{part}").Reload().Tags()["tensors"])
        for part in ("train", "head")
    }
    assert {"epoch_error", "picture", "outputs", "top"} <= tags["head"]
    assert {"epoch_squares", "weight_squares"} <= tags["train"]
    assert any(tag.endswith("/kernel") for tag in tags["train"])
    assert pathlib.Path(run.dir, "report.html").exists()


@pytest.mark.also_on_jax
def test_a_task_resumes_and_is_extended_exactly(capsys):
    def run(**changes):
        data = pairs().shuffle(22, seed=3).batch(8)
        return task(model=lambda: model(0.3), data=data, ema_decay=0.5, **changes)

    whole = run(run_dir="whole")
    with pytest.raises(KeyboardInterrupt):
        run(steps=7, callbacks=[Stop("step", 7)])
    assert run(steps=7).history["step"] == [4, 7]
    longer = run()
    assert longer.dir == "runs/task" and "Resuming at step 7" in capsys.readouterr().err
    for name in ("step", "loss", "squares", "tail/error"):
        assert longer.history[name] == whole.history[name]
    again = run()
    assert "already finished" in capsys.readouterr().err
    for other in (longer, again):
        np.testing.assert_array_equal(other.model.get_weights()[0], whole.model.get_weights()[0])
    with pytest.raises(UsageError, match=r"learning_rate: 0\.1 -> 0\.2"):
        run(run_dir="whole", learning_rate=0.2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cutmix_alpha": 1}, "It is for classifiers"),
        ({"model": "made"}, "function that builds"),
        ({"losses": {}}, "at least one"),
        ({"losses": {"a": (len, "heavy")}}, "its weight"),
        ({"metrics": {"loss": len}}, "own logs"),
        ({"metrics": {"data_wait_seconds": len}}, "own logs"),
        ({"evaluation": {"../up": None}}, "start with a letter"),
        ({"data": lambda step: pairs()}, "must be batched"),
        ({"data": lambda step: tf.data.Dataset.range(4)}, "dictionaries"),
        ({"data": lambda step: pairs().batch(2).map(lambda b: {"z": b["x"]})}, "'x' is not in"),
        ({"losses": {"a": lambda batch, out: batch["z"]}}, "'a' fails .*KeyError"),
        ({"losses": {"a": (lambda b, out: out, lambda s: 1 if s else 0)}}, "ops.where"),
        ({"summaries": lambda batch, out: batch["z"]}, "`summaries` fails"),
        ({"evaluation": {"e": tf.data.Dataset.from_tensors({"x": X})}}, "first e batch"),
        ({"gradient_accumulation_steps": 11}, "never update"),
        ({"steps": 0}, "at least 1"),
    ],
)
def test_a_wrong_task_is_refused_before_it_has_a_folder(changes, message):
    with pytest.raises(UsageError, match=message):
        task(**changes)
    assert not list(pathlib.Path().iterdir())


class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense = keras.layers.Dense(1)

    def call(self, batch):
        return self.dense(batch["x"])


def test_a_subclassed_model_is_served_with_the_entries_that_it_reads():
    run = task(model=Subclassed, steps=2, evaluation=None)
    served = tf.saved_model.load(f"{run.dir}/saved_model")
    (output,) = served.signatures["serving_default"](x=tf.constant(X)).values()
    np.testing.assert_allclose(output, run.model({"x": X}), rtol=1e-5)


def test_a_short_task_that_never_takes_a_step_is_no_success():
    with pytest.raises(RunError, match="diverged"):
        task(losses={"nan": lambda b, out: out * np.nan}, steps=3, evaluation=None)


def test_the_example_beats_averaging_the_two_frames():
    history = kcv_train.train(recipe="multi_loss", steps=80, batch_size=8, report=False).history
    assert history["fast/psnr"][-1] > history["fast/averaging_psnr"][-1] + 1


def test_a_model_that_cannot_be_exported_still_ends_its_run(monkeypatch, capsys):
    def refuse(*args, **kwargs):
        raise NotImplementedError("no such op")

    monkeypatch.setattr(keras.Model, "export", refuse)
    run = task(steps=4)
    out, err = capsys.readouterr()
    assert "no such op" in err and "last.keras" in err and "SavedModel:" not in out
    assert pathlib.Path(run.dir, "results.json").exists()
