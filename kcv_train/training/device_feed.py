"""A classifier's training batches, which each step makes from the images in device memory."""

import functools
import math

import numpy as np
from keras import ops

from kcv_train.augment import device_sequence
from kcv_train.augment.keras_random import KeyedRandom
from kcv_train.config import Config
from kcv_train.data.pipeline import epochs, weighting
from kcv_train.runtime.devices import Devices
from kcv_train.training import device_cache
from kcv_train.training.device_cache import CachedSplit
from kcv_train.training.engine.pure import Tensor
from kcv_train.training.engine.resident import (
    BatchSpec,
    Columns,
    DeviceBatches,
    MakeBatch,
    ResidentSteps,
)
from kcv_train.training.engine.step import Batch
from kcv_train.training.engine.trainer import BaseTrainer
from kcv_train.training.plan import TrainingPlan
from kcv_train.training.progressive import Size

#: Limits on the steps of one call and on their pixels per device, so that signals are handled soon.
_MOST_STEPS, _MOST_PIXELS, _MOST_PIXELS_ON_CPU = 32, 2**24, 2**13


def compiles_loop(devices: Devices) -> bool:
    """A CPU gains nothing from it, and XLA's convolutions for one are slower inside a loop."""
    return devices.plan.xla and devices.facts.kind != "cpu"


class DeviceFeed:
    """Has the interface of `TrainingFeed`. A batch depends only on the seed and the step number.

    Args:
        every_step: Whether a callback needs to see each step.
    """

    def __init__(
        self,
        config: Config,
        plan: TrainingPlan,
        trainer: BaseTrainer,
        data: CachedSplit,
        every_step: bool = False,
    ) -> None:
        self._config, self._plan, self._trainer, self._data = config, plan, trainer, data
        self._every_step = every_step or plan.scope.is_dry_run
        self._steps_per_epoch = len(data.split) // plan.global_batch_size
        self._order = functools.lru_cache(2)(self._order_of)
        self._makers = {
            size: functools.partial(self._batch, device_cache.at_size(config, size))
            for size, _ in plan.scope.sizes
        }

    def batches(self, start: int) -> ResidentSteps:
        """Returns what `fit()` takes, from a step on."""
        config, devices = self._config, self._trainer.devices
        in_loop = compiles_loop(devices)
        pixels = self._plan.global_batch_size * math.prod(self._plan.phases.full_size)
        most = _MOST_PIXELS_ON_CPU if devices.facts.kind == "cpu" else _MOST_PIXELS
        limits = (
            1 if self._every_step else _MOST_STEPS,
            max(most * devices.plan.replicas // pixels, 1),
            config.log_every_steps,
            config.checkpoint_every_steps,
        )
        steps_per_call = min(filter(None, limits))
        return ResidentSteps(
            self._data.cached, start, self._spec, self._make, steps_per_call, in_loop
        )

    def full_sized(self, start: int, count: int) -> DeviceBatches:
        """Returns `count` fully augmented batches, from a step on."""
        make, cached = self._makers[self._plan.phases.full_size], self._data.cached
        specs = [self._spec(step) for step in range(start, start + count)]
        return DeviceBatches(
            lambda: (self._trainer.resident_batch(cached, make, spec) for spec in specs)
        )

    def first_batch(self, start: int) -> Batch:
        """Returns a step's batch at full size, in NumPy. Every host must call it."""
        return self._trainer.to_host(next(iter(self.full_sized(start, 1))))

    def _order_of(self, epoch: int) -> np.ndarray:
        """Returns an epoch's positions, a row per step. Others take the place of damaged images."""
        split, readable = self._data.split, self._data.readable
        rng = epochs.generator(self._config.seed, epoch)
        weights = weighting.example_weights(split) if self._config.balanced_sampling else None
        size = self._steps_per_epoch * self._plan.global_batch_size
        order = epochs.shuffled(rng, len(split), size, weights)
        if (damaged := ~readable[order]).any():
            spare = np.flatnonzero(readable) if damaged.all() else order[~damaged]
            order[damaged] = rng.choice(spare, damaged.sum())
        return order.astype(np.int32).reshape(self._steps_per_epoch, -1)

    def _spec(self, step: int) -> BatchSpec:
        epoch, within = divmod(step, self._steps_per_epoch)
        return BatchSpec(self._order(epoch)[within], np.array([self._config.seed, step], np.int32))

    def _make(self, step: int) -> MakeBatch:
        (size, _), *later = self._plan.scope.sizes
        begun: list[Size] = [size for size, first in later if first * self._steps_per_epoch <= step]
        return self._makers[begun[-1] if begun else size]

    def _batch(self, config: Config, columns: Columns, key: Tensor, rows: Tensor | None) -> Batch:
        data = self._data
        images, labels, weights = data.batch(columns)
        drawn = device_sequence.draw(config, KeyedRandom(key), data.sizes(columns), data.size)
        if "flips" in columns:
            odd = key[1] // self._steps_per_epoch % 2
            drawn["flip"] = ops.not_equal(ops.cast(columns["flips"][:, 0], "int32"), odd)
        if mixes := drawn.get("mixes"):
            labels = device_sequence.mix_rows(labels, mixes, config.image_size)
            weights = device_sequence.mix_rows(weights[:, None], mixes, config.image_size)[:, 0]
        if rows is not None:
            labels, weights = device_sequence.rows_of((labels, weights), rows)
        return device_sequence.apply(config, images, drawn, rows), labels, weights
