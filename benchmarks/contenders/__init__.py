"""The contenders that `turns.py` times, and the work that they all do."""

import os
from collections.abc import Callable, Iterable
from typing import Any

SIDE = 224
BATCH_SIZE = 64
CLASSES = 1000
CROP_AREA = (0.8, 1.0)
CROP_ASPECT = (3 / 4, 4 / 3)
ROUNDS = 3
MAGNITUDE = 0.3
#: The chance that a round applies an op, as in KerasCV.
RATE = 10 / 11
#: GluonCV's augmentation.
GLUON_AREA = (0.08, 1.0)
GLUON_JITTER = 0.4
#: Training: SGD's learning rate and momentum, and the label smoothing.
LEARNING_RATE, MOMENTUM, SMOOTHING = 0.01, 0.9, 0.1
CORES = len(os.sched_getaffinity(0))

#: Is told the number of images in each batch.
Tick = Callable[[int], None]


def drain(batches: Iterable[Any], tick: Tick) -> None:
    for batch in batches:
        tick(len(batch[1]))
