"""The training step, against stock Keras and against formulas."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from sklearn.metrics import average_precision_score
from support.plans import plan_of
from tensorflow.core.protobuf.rewriter_config_pb2 import RewriterConfig
from tensorflow.python.eager import context as eager

from kcv_train import Config, UsageError
from kcv_train.models import registry
from kcv_train.runtime import devices
from kcv_train.training.engine.assembly import build_trainer
from kcv_train.training.workloads.classification.class_objective import ClassificationObjective
from kcv_train.training.workloads.classification.mean_ap import MeanAveragePrecision

pytestmark = pytest.mark.usefixtures("tiny_model")

RNG = np.random.default_rng(0)
IMAGES = RNG.integers(0, 256, (32, 12, 12, 3)).astype("float32")
LABELS = np.eye(7, dtype="float32")[RNG.integers(0, 7, 32)]


def network(**options):
    keras.utils.set_random_seed(0)
    return registry.build("Tiny", 7, (12, 12), {"dropout": 0, **options})


def trainer(model, batch=8, **settings):
    settings = {"learning_rate_schedule": "ReduceOnPlateau", "precision": "float32", **settings}
    config = Config(**settings)
    objective = ClassificationObjective(7, False, config.label_smoothing)
    return build_trainer(
        config, model, objective, devices.find(config, 1), plan_of(config, batch, 0.1, 4)
    )


def batches(batch=8, images=IMAGES, labels=LABELS, weights=None):
    weights = np.ones(len(images), "float32") if weights is None else weights
    return tf.data.Dataset.from_tensor_slices((images, labels, weights)).batch(batch, True)


def fit(model, dataset, **arguments):
    return model.fit(dataset, verbose=0, shuffle=False, **arguments).history


def assert_same_weights(ours, theirs, **tolerance):
    for a, b in zip(ours.get_weights(), theirs.get_weights(), strict=True):
        np.testing.assert_allclose(a, b, **{"atol": 2e-6, "rtol": 1e-5, **tolerance})


def test_it_trains_as_stock_keras_does():
    weights = RNG.uniform(0.5, 2, 32).astype("float32")
    ours, stock = network(), network()
    for model in (ours, stock):
        model.get_layer("logits").kernel.regularizer = keras.regularizers.L2(0.01)
    stock.compile(
        keras.optimizers.SGD(0.1, momentum=0.9, global_clipnorm=0.3),
        keras.losses.CategoricalCrossentropy(label_smoothing=0.1),
        metrics=["accuracy", keras.metrics.TopKCategoricalAccuracy(name="top5_accuracy")],
    )
    expected = fit(stock, batches(weights=weights), epochs=2, validation_data=batches())
    history = fit(
        trainer(ours, clip_norm=0.3), batches(weights=weights), epochs=2, validation_data=batches()
    )
    assert_same_weights(ours, stock)
    assert history.keys() == expected.keys()
    for name, values in expected.items():
        assert history[name] == pytest.approx(values, rel=1e-5), name


def test_accumulated_steps_equal_one_large_batch_and_count_once_in_schedule_and_ema():
    settings = dict(learning_rate_schedule="CosineDecayWithWarmup", clip_norm=0.1, ema_decay=0.9)
    small, large = network(batch_norm=False), network(batch_norm=False)
    summing = trainer(small, 8, gradient_accumulation_steps=2, epochs=2, **settings)
    plain = trainer(large, 16, epochs=1, **settings)  # Both schedules are four updates long.
    fit(summing, batches(8), epochs=2)
    fit(plain, batches(16), epochs=2)
    assert int(summing.optimizer.iterations) == 4
    assert_same_weights(small, large)
    with summing.averaged(), plain.averaged():
        assert_same_weights(small, large)


def test_ema_follows_its_formula_is_validated_and_leaves_the_live_weights_alone():
    model, live = network(), network()
    average, seen = model.get_weights(), []
    record = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: seen.append(live.get_weights())
    )
    fit(trainer(live), batches(), epochs=2, callbacks=[record])
    for updates, weights in enumerate(seen, 1):
        decay = min(0.4, (1 + updates) / (10 + updates))
        average = [decay * a + (1 - decay) * w for a, w in zip(average, weights, strict=True)]

    averaging = trainer(model, ema_decay=0.4)
    history = fit(averaging, batches(), epochs=2, validation_data=batches())
    assert_same_weights(model, live, atol=0, rtol=0)
    live.set_weights(average)
    with averaging.averaged():
        assert_same_weights(model, live)
    loss = keras.losses.CategoricalCrossentropy(label_smoothing=0.1)(LABELS, live(IMAGES))
    assert history["val_loss"][-1] == pytest.approx(float(loss), rel=1e-5)


def test_a_step_that_is_not_finite_changes_nothing():
    poisoned = IMAGES.copy()
    poisoned[9] = np.nan
    clean = np.r_[0:8, 16:32]
    settings = dict(ema_decay=0.9, gradient_accumulation_steps=2)
    hit, spared = trainer(network(), **settings), trainer(network(), **settings)
    history = fit(hit, batches(images=poisoned))
    assert history == fit(spared, batches(images=IMAGES[clean], labels=LABELS[clean]))
    assert int(hit.last.health["skipped"]) == 1
    expected = spared.snapshot()
    for name, array in hit.snapshot().items():
        if not name.startswith("guard/"):
            np.testing.assert_array_equal(array, expected[name], name)


def test_a_step_on_the_cpu_runs_without_the_rewrite_that_sums_in_arrival_order(monkeypatch):
    # The rewrite only starts in steps of several gigabytes, so this looks at the switch.
    def memory_optimization():
        options = eager.context().function_call_options.config_proto_serialized
        config = tf.compat.v1.ConfigProto.FromString(options)
        return config.graph_options.rewrite_options.memory_optimization

    stepping, seen, before = trainer(network()), set(), memory_optimization()
    graph = stepping.train_graph
    monkeypatch.setattr(
        stepping, "train_graph", lambda batch: seen.add(memory_optimization()) or graph(batch)
    )
    fit(stepping, batches())
    assert seen == {RewriterConfig.NO_MEM_OPT} and memory_optimization() == before not in seen


def test_batch_norm_is_re_estimated_from_the_batches_themselves():
    model = network()
    estimating = trainer(model)
    estimating.fit(batches(), validation_data=batches(), batch_norm_batches=batches(), verbose=0)
    norm = next(x for x in model.layers if isinstance(x, keras.layers.BatchNormalization))
    inputs = np.array(keras.Model(model.input, norm.input)(IMAGES)).reshape(4, -1, 8)
    np.testing.assert_allclose(norm.moving_mean, inputs.mean((0, 1)), atol=1e-6)
    np.testing.assert_allclose(norm.moving_variance, inputs.var(1).mean(0), rtol=1e-4)


def test_mean_average_precision_matches_scikit_learn_and_ignores_padding():
    labels = (RNG.random((300, 5)) < 0.3).astype("float32")
    logits = (RNG.normal(size=(300, 5)) * 2 + labels * 2).astype("float32")
    metric = MeanAveragePrecision(5)
    for part in np.split(np.arange(300), 3):
        metric.update_state(labels[part], logits[part], (part < 250).astype("float32"))
    expected = average_precision_score(labels[:250], logits[:250])
    assert float(metric.result()) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    "loss",
    [
        "categorical_crossentropy",
        keras.losses.CategoricalCrossentropy(),
        keras.losses.CategoricalCrossentropy(from_logits=True),
        lambda labels, probabilities: -keras.ops.log(keras.ops.sum(labels * probabilities, -1)),
    ],
)
def test_a_users_loss_gets_the_output_that_it_expects(loss):
    logits = RNG.normal(size=(32, 7)).astype("float32")
    expected = np.log(np.exp(logits).sum(1)) - (logits * LABELS).sum(1)
    losses = ClassificationObjective(7, False, 0.1, loss).losses(
        tf.constant(LABELS), tf.constant(logits)
    )
    np.testing.assert_allclose(losses, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("extras", "message"),
    [
        ({"loss": lambda labels, outputs: labels[:, :2] - outputs}, "fails on one-hot labels"),
        ({"loss": "no_such_loss"}, "no_such_loss"),
        ({"loss": lambda y, p: keras.ops.mean(y - p)}, "a value per example"),
        ({"metrics": [keras.metrics.F1Score()]}, "must give one number"),
        ({"metrics": [keras.metrics.Precision(name="loss")]}, "Two metrics"),
    ],
)
def test_a_loss_or_metric_that_does_not_fit_is_refused_at_the_start(extras, message):
    with pytest.raises(UsageError, match=message):
        ClassificationObjective(7, False, 0.1, **extras)
