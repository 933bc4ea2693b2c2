import json
import math
import os
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

from kcv_train import schedules
from kcv_train.errors import UsageError

STEPS = range(60)


def cosine(p):
    return (1 + math.cos(math.pi * min(p, 1))) / 2


def warm_hold_cosine(n):
    if n < 10:
        return 0.01 + 0.09 * n / 10
    return 0.1 if n < 15 else 0.1 * cosine((n - 15) / 35)


# The expression that makes each schedule, and its rate at step n.
CASES = {
    "WarmUpCosineDecay(10, 50, hold=5, start_lr=0.01, target_lr=0.1)": warm_hold_cosine,
    "WarmUpCosineDecay(0, 50, target_lr=1)": lambda n: cosine(n / 50),
    "WarmUpCosineDecay(10, 20, hold=10, target_lr=1)": lambda n: min(n / 10, 1) * (n < 20),
    "WarmUpCosineDecay(2.5, 50, target_lr=1)": (
        lambda n: n / 2.5 if n < 2.5 else cosine((n - 2.5) / 47.5)
    ),
    "WarmUpCosineDecay(30, 20, target_lr=1)": lambda n: n / 30 * (n < 20),
    "factor_decay(1, 7, 0.5, final_lr=0.02)": (
        lambda n: max(0.5 ** sum(n > k for k in range(7, 60, 7)), 0.02)
    ),
    "multi_factor_decay(1, [10, 25])": lambda n: 0.1 ** ((n > 10) + (n > 25)),
    "multi_factor_decay(2, [])": lambda n: 2,
    "polynomial_decay(1, 40, 0.1)": lambda n: 0.1 + 0.9 * max(1 - n / 40, 0) ** 2,
    "polynomial_decay(1, 41, power=0.9)": lambda n: max(1 - n / 41, 0) ** 0.9,
    "linear_decay(1, 40, 0.01)": lambda n: max(1 - 0.99 * n / 40, 0.01),
    "cosine_decay(2, 40, 0.5)": lambda n: 0.5 + 1.5 * cosine(n / 40),
    "inverse_time_decay(1, 0.3)": lambda n: 1 / (1 + 0.3 * n),
    "exponential_decay(1, 20, 0.5)": lambda n: 0.5 ** (n / 20),
    "WarmUp(cosine_decay(1, 40), 10, start_lr=0.2)": (
        lambda n: 0.2 + 0.08 * n if n < 10 else cosine((n - 10) / 40)
    ),
    "WarmUp(multi_factor_decay(1, [20]), 10, shift=False)": (
        lambda n: min(n / 10, 1) if n <= 20 else 0.1
    ),
    "WarmUp(factor_decay(1, 30), 5, start_lr=0.3, mode='constant')": (
        lambda n: 0.3 if n < 5 else 1 if n <= 35 else 0.1
    ),
    "WarmUp(linear_decay(1, 50), 0)": lambda n: max(1 - n / 50, 0),
}


def make(expression):
    return eval(expression, vars(schedules).copy())


def assert_rates(rates, expression):
    expected = [CASES[expression](n) for n in STEPS]
    np.testing.assert_allclose(rates, expected, rtol=1e-5, atol=1e-6, err_msg=expression)


@pytest.mark.parametrize("expression", CASES)
def test_follows_its_formula_after_a_round_trip_through_an_optimizer_config(expression):
    saved = json.dumps(keras.optimizers.serialize(keras.optimizers.SGD(make(expression))))
    optimizer = keras.optimizers.deserialize(json.loads(saved))
    rates = []
    for step in STEPS:
        optimizer._iterations.assign(step)
        rates.append(float(optimizer.learning_rate))
    assert_rates(rates, expression)


def test_every_schedule_compiles_under_xla():
    made = [make(expression) for expression in CASES]
    compiled = tf.function(lambda step: [schedule(step) for schedule in made], jit_compile=True)
    rates = np.array([compiled(tf.constant(step, tf.int64)) for step in STEPS])
    for column, expression in zip(rates.T, CASES, strict=True):
        assert_rates(column, expression)


def test_a_fractional_power_ends_at_the_final_rate_under_xla():
    ends = range(1, 30)

    @tf.function(jit_compile=True)
    def at_the_end(steps):
        return [schedules.polynomial_decay(1, n, 0.25, power=0.5)(steps[n]) for n in ends]

    np.testing.assert_array_equal(at_the_end(tf.range(30)), [0.25] * len(ends))


def test_the_function_takes_arrays_and_tensors():
    rates = schedules.lr_warmup_cosine_decay(np.arange(60), tf.constant(10), 5, 50, 0.01, 0.1)
    assert_rates(rates, next(iter(CASES)))


def test_the_function_warms_up_without_total_steps():
    rates = schedules.lr_warmup_cosine_decay(np.arange(5), 2, hold=1)
    np.testing.assert_allclose(rates, [0, 0.005, 0.01, 0, 0], rtol=1e-6)


def test_drives_a_compiled_fit_and_is_saved_with_the_model(tmp_path):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    model.set_weights([np.zeros((1, 1))])
    schedule = schedules.WarmUpCosineDecay(10, 50, 5, 0.01, 0.1)
    model.compile(keras.optimizers.SGD(schedule), "mae", jit_compile=True)
    model.fit(np.ones((20, 1)), np.full((20, 1), 99.0), batch_size=1, verbose=0)
    # The gradient is always -1, so the weight is the sum of the rates.
    assert model.get_weights()[0].item() == pytest.approx(sum(map(warm_hold_cosine, range(20))))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert float(loaded.optimizer.learning_rate) == pytest.approx(warm_hold_cosine(20))


@pytest.mark.parametrize(
    ("expression", "culprit"),
    [
        ("WarmUpCosineDecay(-1, 10)", "warmup_steps"),
        ("WarmUpCosineDecay(1, 10, target_lr=float('nan'))", "target_lr"),
        ("cosine_decay(1, 0)", "decay_steps"),
        ("cosine_decay(0.1, 5, final_lr=0.2)", "initial_lr"),
        ("factor_decay(1, 0)", "every"),
        ("multi_factor_decay(1, [20, 10])", "steps"),
        ("WarmUp(0.1, 5)", "schedule"),
        ("WarmUp(linear_decay(1, 5), 5, mode='cubic')", "mode"),
    ],
)
def test_a_bad_argument_is_named(expression, culprit):
    with pytest.raises(UsageError, match=f"`{culprit}`"):
        make(expression)


ON_JAX = """
import json, sys

class WithoutTensorFlow:  # Keras itself imports it whenever it can.
    def find_spec(self, name, *args):
        if name == "tensorflow":
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, WithoutTensorFlow())
import jax, keras, numpy as np
from kcv_train.models import registry
from kcv_train import schedules
made = [eval(expression, vars(schedules)) for expression in json.loads(sys.argv[1])]
rates = jax.jit(lambda step: [schedule(step) for schedule in made])
model = registry.build("ResNet18", 3, (32, 32), {})
print(json.dumps({
    "backend": keras.backend.backend(),
    "tensorflow": "tensorflow" in sys.modules,
    "rates": np.array([rates(step) for step in range(60)]).T.tolist(),
    "sum": float(model.predict_on_batch(np.full((1, 32, 32, 3), 200, "uint8")).sum()),
}))
"""


def test_schedules_and_models_run_on_jax_without_tensorflow():
    pytest.importorskip("jax")
    done = subprocess.run(
        [sys.executable, "-c", ON_JAX, json.dumps(list(CASES))],
        env={**os.environ, "KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["backend"] == "jax"
    assert not result["tensorflow"]
    assert result["sum"] == pytest.approx(1, abs=1e-5)
    for rates, expression in zip(result["rates"], CASES, strict=True):
        assert_rates(rates, expression)
