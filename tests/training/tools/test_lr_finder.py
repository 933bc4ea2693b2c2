"""The learning-rate range test."""

import csv
import os
from xml.etree import ElementTree

import keras
import numpy as np
import pytest

import kcv_train
from kcv_train.cli.main import run
from kcv_train.errors import RunError
from kcv_train.training.tools import lr_finder

RATES = np.geomspace(1e-6, 10, 100)


@pytest.mark.parametrize("falls", [True, False])
def test_the_suggestion_is_a_tenth_of_where_the_loss_turns(falls):
    loss = 2 - falls / (1 + 1e-3 / RATES) + 2 * np.maximum(np.log10(RATES / 0.1), 0)
    for seed in range(20):
        noisy = loss + np.random.default_rng(seed).normal(0, 0.08, 100)
        assert 0.005 < lr_finder.suggest(list(RATES), list(noisy)) < 0.02


def test_a_loss_that_is_never_finite_gets_no_suggestion():
    with pytest.raises(RunError, match="smallest learning rates"):
        lr_finder.suggest([], [])


def test_it_finds_where_descent_on_a_parabola_must_diverge(records, tmp_path):
    """Each logit is its bias b. The loss 5|b - 3|^2 has a curvature of 10: stable below 0.2."""

    def parabola(labels, logits):
        return 5 * keras.ops.sum(keras.ops.square(logits - 3), -1)

    parabola.from_logits = True
    blind = [keras.layers.Rescaling(0.0), keras.layers.Flatten(), keras.layers.Dense(4)]
    model = keras.Sequential([keras.Input((4, 4, 3)), *blind])
    found = kcv_train.find_learning_rate(
        data=records, model=model, loss=parabola, image_size=4, momentum=0, batch_size=8,
        global_batch_size=16, gradient_accumulation_steps=2, run_dir=tmp_path, cutmix_alpha=0,
        randaugment_rounds=0, precision="float32",
    )  # fmt: skip
    # The run would double `initial_learning_rate`, for twice the batch.
    np.testing.assert_allclose(found.rates, RATES[: len(found.rates)] / 2, rtol=1e-6)
    expected = 180 * np.cumprod([1, *(1 - 10 * RATES) ** 2])
    np.testing.assert_allclose(found.losses[:65], expected[:65], rtol=1e-3)
    assert len(found.losses) < 100 and 0.01 <= found.suggestion <= 0.06
    assert not model.layers[-1].bias.numpy().any()


def test_the_command_writes_a_plot_and_a_table_and_no_run(settings, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    flags = [f"--{name}={value}" for name, value in settings.items()]
    assert run(["train", "--find_learning_rate", *flags]) == 0
    said = capsys.readouterr().out.split()
    assert said[:2] == ["Suggested:", "--initial_learning_rate"]
    assert os.listdir("runs") == ["train-rate-test"]
    assert f"suggested: {said[2]}" in ElementTree.parse(said[-1]).getroot().itertext()
    with open("runs/train-rate-test/rate_test.csv") as file:
        rows = list(csv.DictReader(file))
    assert float(rows[0]["learning_rate"]) < float(said[2]) < float(rows[-1]["learning_rate"])
    assert run(["train", "--find_learning_rate", "--data", "photos", "--gpus", "cpu"]) == 2
    assert "only epoch is the probe's" in capsys.readouterr().err
