import importlib
import inspect

import keras
import numpy as np
import pytest

from kcv_train.errors import UsageError
from kcv_train.models import registry
from kcv_train.models.architectures import applications

PIXELS = np.random.default_rng(0).integers(0, 256, (2, 32, 40, 3), dtype=np.uint8)
APPLICATIONS = dict(inspect.getmembers(keras.applications, inspect.isfunction))


@pytest.fixture(scope="module")
def resnet18():
    return registry.build("ResNet18", 1000, (32, 40), {})


@pytest.fixture
def mixed_precision():
    keras.config.set_dtype_policy("mixed_bfloat16")
    yield
    keras.config.set_dtype_policy("float32")


def test_every_keras_application_is_offered():
    assert len(APPLICATIONS) > 35
    assert set(applications.FAMILY.architectures) == set(APPLICATIONS) < set(registry.names())


@pytest.mark.parametrize("family", sorted({f.__module__ for f in APPLICATIONS.values()}))
def test_scaling_matches_the_familys_preprocess_input(family):
    expected = importlib.import_module(family).preprocess_input(PIXELS.astype("float32"))
    scaling = applications._SCALING[family.rpartition(".")[2]]
    images = keras.Input(PIXELS.shape[1:])
    scaled = keras.Model(images, scaling(images))(PIXELS) if scaling else PIXELS
    np.testing.assert_allclose(scaled, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("MobileNet", {"alpha": 0.25}),
        ("MobileNetV3Small", {"minimalistic": True}),
        ("VGG16", {}),
    ],
)
def test_gives_what_the_keras_model_gives_with_the_same_weights(name, kwargs):
    ours = registry.build(name, 5, (32, 40), kwargs)
    theirs = APPLICATIONS[name](weights=None, input_shape=(32, 40, 3), classes=5, **kwargs)
    preprocess = importlib.import_module(APPLICATIONS[name].__module__).preprocess_input
    if name == "VGG16":  # It has no BatchNorm to keep the signal from fading.
        theirs.set_weights([1.15 * value for value in theirs.get_weights()])
    pairs = zip(ours.weights, theirs.get_weights(), strict=True)
    ours.set_weights([value.reshape(weight.shape) for weight, value in pairs])
    rates = []
    for model in (ours, theirs):
        dropouts = [layer for layer in model.layers if isinstance(layer, keras.layers.Dropout)]
        rates.append([layer.rate for layer in dropouts])
        for layer in dropouts:
            layer.rate = 0.0
    assert rates[0] == rates[1]
    # Batch statistics keep the signal of an untrained network from fading to nothing.
    expected = theirs(preprocess(PIXELS.astype("float32")), training=True)
    assert np.abs(expected[0] - expected[1]).max() > 1e-3
    np.testing.assert_allclose(ours(PIXELS, training=True), expected, atol=2e-4)


def test_resnet18_has_torchvisions_parameter_count(resnet18):
    assert sum(np.prod(weight.shape) for weight in resnet18.trainable_weights) == 11_689_512


def test_resnet18_starts_from_he_initialisation(resnet18):
    kernel = resnet18.get_layer("layer3_0_conv1").kernel.numpy()
    assert kernel.std() == pytest.approx((2 / (3 * 3 * 256)) ** 0.5, rel=0.02)


def numpy_resnet18(model, pixels):
    """The forward pass as PyTorch defines it."""

    def windows(x, size, stride, fill=0.0):
        pad = (size // 2, size // 2)
        x = np.pad(x, [(0, 0), pad, pad, (0, 0)], constant_values=fill)
        view = np.lib.stride_tricks.sliding_window_view(x, (size, size), axis=(1, 2))
        return view[:, ::stride, ::stride]

    def conv_bn(x, conv, bn, stride=1):
        (kernel,) = model.get_layer(conv).get_weights()
        gamma, beta, mean, variance = model.get_layer(bn).get_weights()
        x = np.tensordot(windows(x, len(kernel), stride), kernel, ([4, 5, 3], [0, 1, 2]))
        return (x - mean) / np.sqrt(variance + 1e-5) * gamma + beta

    x = (pixels / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    x = windows(conv_bn(x, "conv1", "bn1", 2).clip(0), 3, 2, -np.inf).max(axis=(4, 5))
    for n in (f"layer{stage}_{block}" for stage in "1234" for block in "01"):
        stride = 2 if n in ("layer2_0", "layer3_0", "layer4_0") else 1
        y = conv_bn(conv_bn(x, f"{n}_conv1", f"{n}_bn1", stride).clip(0), f"{n}_conv2", f"{n}_bn2")
        if stride == 2:
            x = conv_bn(x, f"{n}_downsample_0", f"{n}_downsample_1", 2)
        x = (x + y).clip(0)
    kernel, bias = model.get_layer("logits").get_weights()
    return x.mean(axis=(1, 2)) @ kernel + bias


def test_resnet18_computes_what_pytorch_defines(resnet18):
    logits = keras.Model(resnet18.input, resnet18.get_layer("logits").output)(PIXELS)
    np.testing.assert_allclose(logits, numpy_resnet18(resnet18, PIXELS), atol=1e-4)


def test_zero_last_gamma_zeroes_the_last_norm_of_each_block():
    model = registry.build("ResNet18", 2, (32, 32), {"zero_last_gamma": True})
    zeroed = [w.path for w in model.weights if w.name == "gamma" and not w.numpy().any()]
    assert zeroed == [f"layer{stage}_{block}_bn2/gamma" for stage in "1234" for block in "01"]


def test_the_head_stays_float32_under_mixed_precision_and_after_saving(mixed_precision, tmp_path):
    model = registry.build("MobileNet", 4, (32, 40), {"alpha": 0.25}, multi_label=True)
    model.get_layer("logits").bias.assign([0.0, 1.001, 2.0, -3.0])
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.get_layer("conv1").compute_dtype == "bfloat16"
    head = [(layer.name, layer.compute_dtype) for layer in loaded.layers[-2:]]
    assert head == [("logits", "float32"), ("probabilities", "float32")]
    expected = 1 / (1 + np.exp([0.0, -1.001, -2.0, 3.0]))
    np.testing.assert_allclose(loaded(PIXELS)[0], expected, atol=1e-5)


def test_the_bgr_scaling_survives_saving(tmp_path):
    images = keras.Input(PIXELS.shape[1:])
    keras.Model(images, applications._SCALING["resnet"](images)).save(tmp_path / "model.keras")
    expected = keras.applications.resnet.preprocess_input(PIXELS.astype("float32"))
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(loaded(PIXELS), expected, atol=1e-4)


def test_names_forgive_case_and_typos_get_suggestions():
    assert registry.check_name("resnet50v2") == "ResNet50V2"
    assert registry.check_name("efficientnet_b0") == "EfficientNetB0"
    with pytest.raises(UsageError, match="Did you mean ResNet50V2"):
        registry.check_name("ResNt50V2")
    with pytest.raises(UsageError, match="`kcv-train models` lists them"):
        registry.check_name("zzz")


@pytest.mark.parametrize(
    ("name", "size", "kwargs", "message"),
    [
        ("MobileNet", 32, {"alpa": 1}, "not an option of MobileNet. Did you mean alpha"),
        ("ResNet50", 32, {"depth": 1}, "It takes none"),
        ("ResNet18", 32, {"classes": 3}, "comes from the data"),
        ("VGG16", 32, {"weights": "imagenet"}, "Remove `weights`"),
        ("MobileNet", 32, {"alpha": 0}, "'alpha': 0"),
        ("ResNet18", 32, {"zero_last_gamma": "no"}, "True or False"),
        ("InceptionV3", 64, {}, "at least 75x75. Change `image_size`"),
    ],
)
def test_a_mistake_gets_a_short_message(name, size, kwargs, message):
    with pytest.raises(UsageError, match=message) as caught:
        registry.build(name, 3, (size, size), kwargs)
    assert len(str(caught.value)) < 250
