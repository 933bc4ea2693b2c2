"""The probe, freezing and the choice of the default recipe."""

import json
import pathlib

import keras
import numpy as np
import pytest
from fault_drill import outcome
from sklearn.linear_model import LogisticRegression
from support.callbacks import Stop

import kcv_train
from kcv_train import UsageError
from kcv_train.data.splits import label_rows
from kcv_train.inference.linear import logistic_regression
from kcv_train.inference.linear.probe_problem import Problem
from kcv_train.models import registry
from kcv_train.runs import origin
from kcv_train.runtime import machine
from kcv_train.training import fitting, request
from kcv_train.training.engine.trainer import BaseTrainer
from kcv_train.training.tools import linear_probe

#: Every feature of the step at once. Tiny's backbone has two blocks.
STAGED = dict(
    model_name=None, epochs=4, probe=True, freeze=1, unfreeze_epochs=(2, 3), layer_decay=0.5,
    optimizer="lamb", weight_decay=0.01, ema_decay=0.5, binary_cross_entropy=True,
    gradient_accumulation_steps=4, train_image_size=12, random_erasing=0.5, vertical_flip=True,
)  # fmt: skip


def backbone():
    keras.utils.set_random_seed(1)
    return registry.build("Tiny", 4, (16, 16), {})


class Changes(keras.callbacks.Callback):
    """Notes which of the convolutions and BatchNorm statistics have moved after each epoch."""

    def __init__(self):
        super().__init__()
        self.moved = []

    def watched(self):
        weights = self.model.network.weights
        return [np.array(w) for w in weights if w.name == "moving_mean" or len(w.shape) == 4]

    def on_train_begin(self, logs=None):
        self.start = self.watched()

    def on_epoch_end(self, epoch, logs=None):
        pairs = zip(self.start, self.watched(), strict=True)
        self.moved.append([not np.array_equal(*pair) for pair in pairs])


@pytest.mark.also_on_jax
@pytest.mark.slow
def test_a_probe_then_staged_unfreezing_resumes_exactly(train, monkeypatch, capsys):
    changes = Changes()
    whole = train(**STAGED, model=backbone(), run_dir="whole", callbacks=[changes], report=True)
    assert changes.moved == [[False] * 4, [False] * 4, [False, False, True, True], [True] * 4]
    assert all(layer.trainable for layer in whole.model.layers)
    assert whole.history["accuracy"][0] > 0.4  # The probe's, where chance is 0.25.
    assert {"augmented.png", "report.html"} < {p.name for p in pathlib.Path("whole").iterdir()}
    assert "srcdoc" in whole._repr_html_()

    monkeypatch.setenv("KCV_TRAIN_CACHE", "another machine")
    polls = iter([False, False, True])

    def poll(self, batch=0, logs=None):
        if next(polls, False):
            raise fitting.Interrupted(2)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(fitting.Interrupts, "poll", poll)
        train(**STAGED, model=backbone(), run_dir="cut")
    (stored,) = pathlib.Path("cut/checkpoints").glob("features-*")
    assert np.load(stored)["features"].shape == (24, 8)
    monkeypatch.setenv("KCV_TRAIN_CACHE", "a third machine")
    with pytest.raises(KeyboardInterrupt):
        train(**STAGED, model=backbone(), run_dir="cut", callbacks=[Stop("step", 9)])
    assert "The features of 24 images are in the cache" in capsys.readouterr().err
    train(**STAGED, model=backbone(), run_dir="cut")
    assert "Resuming at step 15" in capsys.readouterr().err
    assert outcome(pathlib.Path("cut")) == outcome(pathlib.Path("whole"))
    assert not stored.exists()


def test_a_run_that_only_probes_is_calibrated_and_evaluates_as_it_logged(
    train, monkeypatch, capsys, tmp_path
):
    monkeypatch.setenv("KCV_TRAIN_CACHE", str(tmp_path / "cache"))  # It holds no features yet.
    monkeypatch.setattr(linear_probe, "_MOST_VALUES", 12 * 36)
    next_batch = BaseTrainer.next_batch

    def slow_batch(trainer, iterator):
        trainer.last.waited += 1000
        return next_batch(trainer, iterator)

    monkeypatch.setattr(BaseTrainer, "next_batch", slow_batch)
    run = train(model_name=None, model=backbone(), probe=True, epochs=1, clip_norm=1, batch_size=8)
    assert run.history["data_wait_seconds"][0] // 1000 == 5  # Once for each batch of features.
    err = capsys.readouterr().err
    assert "uses 36 of the 48" in err and "`clip_norm` has no effect" in err
    hits = run.predictions.logits.argmax(1) == run.predictions.labels
    assert len(hits) == 21 and hits.mean() == pytest.approx(run.history["val_accuracy"][0])
    assert kcv_train.evaluate(run.dir).top1 == pytest.approx(hits.mean())
    stored = json.loads(pathlib.Path(run.dir, "config.json").read_text())
    assert stored["command"].startswith("kcv_train.train(data=") and run.results["temperature"] > 0


def test_the_solver_finds_scikit_learn_s_logistic_regression():
    rng = np.random.default_rng(0)
    classes = rng.integers(0, 3, 90)
    features = (rng.normal(size=(90, 5)) + np.eye(3, 5)[classes]).astype("float32")
    weights = rng.uniform(0.5, 2, 90)
    inputs = np.hstack([features, np.ones((90, 1), "float32")])
    labels = label_rows.of(classes, None, 3)
    solution = logistic_regression.solve(Problem(inputs, labels, weights), 0.01)
    theirs = LogisticRegression(C=100 / weights.sum(), tol=1e-8).fit(features, classes, weights)
    np.testing.assert_allclose(solution[:-1].T, theirs.coef_, atol=5e-3)

    scaled = features * [1, 100, 10, 50, 30] + 1000  # The fit undoes any scale and offset.
    kernel, bias = logistic_regression.fit(Problem(scaled.astype("float32"), labels, weights))
    assert np.mean((scaled @ kernel + bias).argmax(1) == theirs.predict(features)) > 0.85


@pytest.mark.parametrize(
    ("settings", "recipe"),
    [
        ({}, "finetune"),
        ({"pretrained": "hf://timm/resnet18.a1_in1k"}, "finetune"),
        ({"model_name": "ResNet18", "pretrained": "true"}, "finetune"),
        ({"model_name": "ResNet18"}, "train"),
        ({"model_name": "ResNet18", "pretrained": "false"}, "train"),
    ],
)
def test_fine_tuning_is_the_default_unless_a_model_is_named_alone(settings, recipe):
    assert request.default_recipe(settings).name == recipe


def test_the_defaults_suit_the_hardware(monkeypatch, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "dinov2"}')
    (tmp_path / "model.safetensors").touch()
    adapt = request.default_recipe({}).adapt
    for attached, expected in ((False, (1, 196)), (True, (10, 224))):
        monkeypatch.setattr(machine, "usable_accelerator", lambda found=attached: found)
        assert (adapt({}, {})["epochs"], adapt({}, {})["image_size"]) == expected
    rates = [
        adapt({"pretrained": weights}, {}).get("initial_learning_rate")
        for weights in ("hf://google/vit-base-patch16-224", "activity/resnet.h5", str(tmp_path))
    ]
    assert rates == [5e-5, None, 5e-5]
    scratch = adapt({"pretrained": False}, {})
    assert (scratch["model_name"], scratch["probe"]) == ("ResNet18", False)


@pytest.mark.parametrize("setting", ["freeze", "probe"])
def test_a_random_backbone_is_never_frozen(train, setting):
    with pytest.raises(UsageError, match="random backbone"):
        train(**{setting: 1})


def test_the_repeating_command_quotes_text_and_stands_in_for_objects():
    flags = origin.command("imagenet", {"data": "my photos", "image_size": (8, 9), "fresh": 1}, [])
    assert flags == "kcv-train train --recipe=imagenet '--data=my photos' --image_size=8,9"
    call = origin.command(None, {"data": {"train": np.zeros(2)}, "epochs": 2}, ["loss"])
    assert call == "kcv_train.train(data=..., epochs=2, loss=...)"


def test_a_model_with_augmentation_layers_loads_and_exports_after_a_mixed_run(train):
    stages = [kcv_train.layers.RandomCropAndResize(12), keras.layers.RandomFlip()]
    stages += [keras.layers.Flatten(), keras.layers.Rescaling(1 / 64), keras.layers.Dense(4)]
    model = keras.Sequential([keras.Input((16, 16, 3)), *stages])
    run = train(model_name=None, model=model, epochs=1, precision="mixed_bfloat16")
    assert run.model.get_layer(stages[0].name).compute_dtype == "float32"
    kcv_train.export(run, output="model.keras")
    exported = keras.saving.load_model("model.keras")
    pixels = np.random.default_rng(0).integers(0, 256, (8, 16, 16, 3), np.uint8)
    np.testing.assert_array_equal(exported(pixels), exported(pixels, training=False))
