"""The text of `kcv-train models`."""

from kcv_train.models import registry, weights_index


def _weights(name: str) -> str:
    if name in weights_index.HUB_WEIGHTS:
        return weights_index.HUB_WEIGHTS[name]
    if name in weights_index.KERAS_CV_WEIGHTS:
        return f"ImageNet, KerasCV's {weights_index.KERAS_CV_WEIGHTS[name]}"
    return "ImageNet, from Keras" if weights_index.has_weights(name) else "none"


def text() -> str:
    lines = [f"{'--model_name':22}Weights of --pretrained"]
    for family, architectures in registry.FAMILIES.items():
        lines += ["", family, *(f"  {name:20}{_weights(name)}" for name in architectures())]
    lines += [
        "",
        "KerasHub (needs the keras-hub extra)",
        f"  {weights_index.KERAS_HUB + 'PRESET':20}the preset's (a name, handle or folder)",
    ]
    return "\n".join(lines)
