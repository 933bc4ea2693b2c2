"""Shared fixtures. The tests run on the TensorFlow backend unless they start a process."""

import gc
import os
import random

import pytest
import tiny_train
from support import SHARED_DATA, missing

import kcv_train

os.environ.setdefault("KERAS_BACKEND", "tensorflow")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # The tests already run side by side.
gc.set_threshold(100_000)  # As the command does.

SLOW = (
    "test_kills",
    "test_hosts",
    "test_replicas",
    "test_real_samples",
    "test_on_jax",
    "test_distillation",
    "test_progressive",
    "test_many_classes",
)
DEFAULT_KERNELS = (
    "test_guides",
    "test_kills",
    "test_real_samples",
    "test_layer_overrides",
    "test_step",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if {"keras_cv", "keras_hub"} & set(item.fixturenames):
            item.add_marker("older_keras")
        if item.path.stem in SLOW:
            item.add_marker("slow")
        if item.path.stem in DEFAULT_KERNELS:
            item.add_marker("default_kernels")
    if os.environ["KERAS_BACKEND"] != "jax":
        items[:] = [item for item in items if not item.get_closest_marker("on_jax")]
    # Whole runs go first, so that no worker is left alone with them at the end.
    slow = {"training", "runtime", "test_on_jax.py"}
    items.sort(key=lambda item: slow.isdisjoint(item.path.parts[-3:]))


def pytest_runtest_setup(item):
    """Keras draws its initialisers' seeds from `random`, so weights do not depend on test order."""
    random.seed(0)


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        missing("needs the real test data in ../shared/data")
    return SHARED_DATA


@pytest.fixture(scope="session")
def keras_cv():
    try:
        import keras_cv
    except ImportError:
        missing("needs the keras-cv extra")
    return keras_cv


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps record counts and disk caches out of the user's own cache folder."""
    os.environ["KCV_TRAIN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module")
def tiny_model():
    """Registers "Tiny", so that whole runs take seconds."""
    from kcv_train.models import registry

    family = tiny_train.add_tiny_model()
    yield
    registry.FAMILIES.remove(family)


@pytest.fixture(scope="session")
def records(tmp_path_factory):
    """48 training and 21 validation pictures of 4 classes, as ImageNet-format TFRecords."""
    from kcv_train.data import demo

    folder = str(tmp_path_factory.mktemp("records"))
    demo.write_demo_records(folder, image_size=24, classes=4, train=48, validation=21)
    return folder


@pytest.fixture(scope="module")
def settings(records, tiny_model):
    """Six steps an epoch."""
    return dict(
        data=records,
        model_name="Tiny",
        image_size=16,
        batch_size=8,
        epochs=2,
        initial_learning_rate=0.02,
        precision="float32",
        randaugment_rounds=0,
        report=False,
        novelty=False,
        batch_norm_batches=0,
    )


@pytest.fixture
def train(settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda **changes: kcv_train.train(**{**settings, **changes})


@pytest.fixture(scope="session")
def keras_hub():
    try:
        import keras_hub
    except ImportError:
        missing("needs the keras-hub extra")
    return keras_hub
