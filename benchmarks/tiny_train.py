"""`kcv-train` with one more model, "Tiny": quick to step, yet with every kind of state.

The fault drill and the tests start it in place of the real command.
"""

import gc
import os
import sys
from typing import Any


def _tiny(
    images: Any, classes: int, dropout: float = 0.2, batch_norm: bool = True, width: int = 8
) -> Any:
    from keras import layers

    from kcv_train.models.architectures import common

    x = common.symmetric_scaling(images)
    for filters in (8, width):
        x = layers.Conv2D(filters, 3, strides=2, use_bias=not batch_norm)(x)
        x = layers.BatchNormalization(momentum=0.9)(x) if batch_norm else x
        x = layers.Activation("silu")(x)
    x = layers.GlobalAveragePooling2D()(x)
    return common.logits(layers.Dropout(dropout)(x) if dropout else x, classes, "glorot_uniform")


def add_tiny_model() -> Any:
    """Returns its family."""
    from kcv_train.models import registry
    from kcv_train.models.family import Architecture, Family

    family = Family("For tests", {"Tiny": Architecture(_tiny, ("dropout", "batch_norm", "width"))})
    registry.FAMILIES.append(family)
    return family


if __name__ == "__main__":
    from kcv_train.cli.main import main

    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ["KERAS_BACKEND"] = "jax" if "--backend=jax" in sys.argv else "tensorflow"
    gc.set_threshold(100_000)
    add_tiny_model()
    main()
