import subprocess
import sys

import keras
import numpy as np
import pytest

from kcv_train.cli import main
from kcv_train.errors import UsageError
from kcv_train.models import registry
from kcv_train.models.architectures import applications, vit_layers
from kcv_train.models.surgery import blocks, graph

PIXELS = np.random.default_rng(0).uniform(0, 255, (2, 32, 48, 3)).astype("float32")


def trainable(name, size=32, **kwargs):
    with keras.StatelessScope(initialize_variables=False):  # Shapes without values.
        model = registry.build(name, 1000, (size, size), kwargs)
    return sum(np.prod(weight.shape) for weight in model.trainable_weights)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("yolov5n-cls", 2_493_000),
        ("yolov5s-cls.pt", 5_453_480),
        ("yolov5m-cls", 12_957_640),
        ("yolov5x-cls", 48_097_160),
        ("resnet34_v1b", 21_797_672),  # These are timm's.
        ("resnet101_v1b", 44_549_160),
        ("vit_small_patch16_224", 22_050_664),
    ],
)
def test_published_parameter_counts(name, count):
    assert trainable(name, 224) == count


def test_cutoff_counts_the_backbone_layers_kept():
    stem, second, top = 6 * 6 * 3 * 16 + 32, 3 * 3 * 16 * 32 + 64, 32 * 1280 + 2560
    assert trainable("yolov5n-cls", cutoff=2) == stem + second + top + 1281 * 1000
    assert trainable("yolov5n-cls", cutoff=9) == 2_493_000


@pytest.mark.parametrize(
    ("spelling", "name", "weights"),
    [
        ("resnet50", "ResNet50", True),
        ("resnet50_v1b", "ResNet50_v1b", True),
        ("resnet18_v1b", "ResNet18", True),
        ("vit_b_16", "ViT_B16", True),
        ("vit_tiny_patch16_224", "ViT_Ti16", True),
        ("dinov2_vits14", "DINOv2_S14", True),
        ("mobilenet_v3_small", "MobileNetV3Small", True),
        ("CSPDarkNetSBackbone", "CSPDarkNetS", False),
        ("yolov5s-cls.pt", "yolov5s-cls", False),
        ("smallnet", "SmallNet", False),
    ],
)
def test_other_libraries_spellings(spelling, name, weights):
    assert (registry.check_name(spelling), bool(registry.default_weights(spelling))) == (
        name,
        weights,
    )


def test_the_models_command_lists_every_model_with_its_weights(capsys):
    assert main.run(["models"]) == 0
    lines = capsys.readouterr().out.splitlines()
    cells = [line.split(maxsplit=7) for line in lines if line.startswith("  ")]
    rows = {name: weights for name, *_, weights in cells}
    resnet18 = next(row for row in cells if row[0] == "ResNet18")
    assert resnet18[1:3] == ["11.7", "1.81"]  # As torchvision gives them.
    assert set(rows) == {*registry.names(), "keras_hub:PRESET"}
    assert {rows[name] for name in applications.FAMILY.architectures} == {"ImageNet, from Keras"}
    assert (rows["DINOv2_S14"], rows["yolov5s-cls"]) == ("hf://facebook/dinov2-small", "none")


@pytest.mark.parametrize(
    ("name", "kwargs", "message"),
    [
        ("ViT_Ti16", {"pooling": "max"}, '"token" or "average"'),
        ("ViT_Ti16", {"positions": "rope"}, '"learned" or "sincos"'),
        ("ResNet18", {"stochastic_depth": 1}, "from 0 to below 1"),
        ("yolov5n-cls", {"cutoff": 11}, "from 1 to 9"),
    ],
)
def test_bad_options(name, kwargs, message):
    with pytest.raises(UsageError, match=message):
        registry.build(name, 2, (32, 32), kwargs)


def test_stochastic_depth_rises_and_drops_whole_branches_from_seed_variables():
    model = registry.build("ResNet18", 2, (32, 32), {"stochastic_depth": 0.7})
    drops = [layer for layer in model.layers if layer.name.endswith("_drop")]
    np.testing.assert_allclose([layer.rate for layer in drops], np.arange(1, 8) / 10)
    assert len(model.variables) - len(model.weights) == 7
    kept = drops[4](np.ones((200, 2, 2, 3)), training=True).numpy().reshape(200, -1)
    assert set(kept.sum(1)) == {0, 24}


def test_sine_cosine_positions_are_big_visions():
    tokens = vit_layers.Tokens(None, class_token=False)(np.zeros((1, 2, 3, 8)))
    x, y = np.array([2, 2e-4]), np.array([1, 1e-4])
    expected = np.concatenate([np.sin(x), np.cos(x), np.sin(y), np.cos(y)])
    np.testing.assert_allclose(tokens[0, 5], expected, atol=1e-6)


@pytest.fixture(scope="module")
def vit():
    model = registry.build("ViT_Ti16", 3, (32, 32), {"stochastic_depth": 0.1})
    model.get_layer("logits").kernel.assign(np.random.default_rng(0).normal(0, 0.1, (192, 3)))
    return model


def test_a_vit_loads_on_jax_after_a_lazy_import_and_takes_another_size(vit, tmp_path):
    vit.save(tmp_path / "vit.keras")
    np.save(tmp_path / "pixels.npy", PIXELS)
    script = """
import os, sys, numpy, kcv_train
assert "keras" not in sys.modules
os.environ["KERAS_BACKEND"] = "jax"
sys.modules["tensorflow"] = None
import keras
model = keras.saving.load_model("vit.keras")
assert keras.saving.get_registered_object("kcv_train>FactorDecay")
from kcv_train.models.creation import create
from kcv_train.models.surgery.graph import resized
del sys.modules["tensorflow"]  # Keras takes the entry for a loaded TensorFlow.
numpy.save("out.npy", resized(model, (32, 48)).predict_on_batch(numpy.load("pixels.npy")))
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    expected = graph.resized(vit, (32, 48))(PIXELS)
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected, atol=1e-4)


def test_a_resized_model_shares_variables_and_has_its_own_logits(vit):
    wide = graph.resized(vit, (32, 48))
    assert set(map(id, wide.variables)) == set(map(id, vit.variables))
    logits = keras.Model(wide.input, wide.get_layer("logits").output)(PIXELS)
    np.testing.assert_allclose(keras.ops.softmax(logits), wide(PIXELS), atol=1e-6)
    assert vit.get_layer("logits").input.shape == (None, 192)


def test_a_flattening_model_cannot_be_resized():
    with pytest.raises(UsageError, match="built for 28x28 images and cannot take 56x56"):
        graph.resized(registry.build("SmallNet", 2, (28, 28), {}), (56, 56))


@pytest.mark.parametrize(
    ("name", "count", "second"),
    [
        ("ResNet18", 9, "layer1_0_conv1"),
        ("DINOv2_S14", 13, "blocks_0_norm1"),
        ("MobileNetV2", 19, "expanded_conv_depthwise"),
        ("ResNet50V2", 17, "conv2_block1_preact_bn"),
    ],
)
def test_blocks_follow_the_architecture_and_hold_each_weight_once(name, count, second):
    with keras.StatelessScope(initialize_variables=False):
        model = registry.build(name, 2, (32, 32), {})
    backbone, head = blocks.blocks(model)
    assert (len(backbone), backbone[1][0].name) == (count, second)
    assert [layer.name for layer in head] == ["logits"]
    held = [id(w) for block in (*backbone, head) for layer in block for w in layer.weights]
    assert sorted(held) == sorted(map(id, model.weights))
