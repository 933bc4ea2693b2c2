"""A small, fast network for images of 28 to 32 pixels."""

from keras import KerasTensor, layers

from kcv_train.models.architectures import common
from kcv_train.models.family import Architecture, Family


def _unit(x: KerasTensor, filters: int, name: str, pool: bool = False) -> KerasTensor:
    x = layers.Conv2D(filters, 3, padding="same", use_bias=False, name=f"{name}_conv")(x)
    if pool:  # Before the norm, which then has a quarter of the values to go through.
        x = layers.MaxPooling2D(name=f"{name}_pool")(x)
    x = layers.BatchNormalization(momentum=0.9, epsilon=1e-5, name=f"{name}_bn")(x)
    return layers.ReLU(name=f"{name}_relu")(x)


def _apply(images: KerasTensor, num_classes: int, width: int = 32) -> KerasTensor:
    x = _unit(common.symmetric_scaling(images), width, "unit1", pool=True)
    x = _unit(x, width * 3 // 2, "unit2")
    x = _unit(x, width * 2, "unit3", pool=True)
    x = _unit(x, width * 3, "unit4")
    x = _unit(x, width * 3, "unit5", pool=True)
    x = layers.Flatten(name="features")(x)
    return common.logits(layers.Dropout(0.2, name="dropout")(x), num_classes, "zeros")


FAMILY = Family("For 28 to 32 pixels", {"SmallNet": Architecture(_apply, ("width",))})
