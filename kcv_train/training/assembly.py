"""Builds the network and the trainer around it."""

import dataclasses
import gc
from collections.abc import Callable, Sequence
from typing import Any

import keras

from kcv_train.config import Config
from kcv_train.data.splits.types import Split
from kcv_train.models import creation
from kcv_train.runs import model_file
from kcv_train.runtime.devices import Devices
from kcv_train.runtime.hosts import Hosts
from kcv_train.training import learning_rate, progressive
from kcv_train.training import plan as paces
from kcv_train.training.engine import optimizers, param_groups
from kcv_train.training.engine.step import Step
from kcv_train.training.engine.trainer import Trainer
from kcv_train.training.engine.updater import Updater
from kcv_train.training.plan import Pace
from kcv_train.training.tools import auto_batch
from kcv_train.training.workloads.classification.class_objective import Objective, Scoring

TOO_LARGE = "The model does not fit in device memory. Use a smaller model, image or --batch_size."
_CALIBRATION_IMAGES = 256
_STALE_SHARE = 0.01


@dataclasses.dataclass(frozen=True)
class Extras:
    """The user's own code, which a Config cannot hold. `kcv_train.train` describes each."""

    callbacks: Sequence[Any] = ()
    metrics: Sequence[Any] = ()
    loss: Any = None
    augment: Callable[..., Any] | None = None
    model: Any = None
    #: A recipe's own way to number its run folders, and to print an epoch's logs.
    choose_folder: Callable[[Config, Any], str] | None = None
    show_epoch: Callable[[int, dict[str, float]], None] | None = None


def network(config: Config, train: Split, extras: Extras, devices: Devices) -> keras.Model:
    keras.utils.set_random_seed(config.seed)
    with devices.strategy.scope(), model_file.quick_initialisers():
        return creation.create(config, train.class_names, train.multi_label, extras.model)


def objective(config: Config, train: Split, extras: Extras) -> Objective:
    return Objective(
        len(train.class_names),
        train.multi_label,
        config.label_smoothing,
        extras.loss,
        extras.metrics,
        binary=config.binary_cross_entropy,
        features=config.probe,
        training_sizes=[stage.size for stage in progressive.stages(config)],
    )


def trainer(
    config: Config,
    network: keras.Model,
    objective: Scoring,
    devices: Devices,
    pace: Pace,
    rate: Any = None,
) -> Trainer:
    """`rate`, a number or a schedule, replaces the one that the settings describe."""
    plan, given = devices.plan, param_groups.assign(network, config, pace)
    with devices.strategy.scope():
        rate = rate or learning_rate.schedule(config, pace) or pace.learning_rate
        optimizer = optimizers.build(config, rate)
        scale_loss = plan.precision == "mixed_float16"
        updater = Updater(network, optimizer, given.weights, config, scale_loss)
    shares = 1 if plan.backend == "jax" else plan.replicas
    step = Step(network, objective, updater, given, pace.global_batch_size, shares)
    if plan.backend == "jax":
        from kcv_train.training.engine.jax_trainer import JaxTrainer

        return JaxTrainer(network, step, devices)
    from kcv_train.training.engine.tensorflow_trainer import TensorFlowTrainer

    return TensorFlowTrainer(network, step, devices, config.sync_batch_norm)


def fitted_pace(
    config: Config, network: keras.Model, train: Split, devices: Devices, hosts: Hosts
) -> Pace:
    """Returns the pace of the largest batch that fits beside the optimizer's state."""
    replicas, examples = devices.plan.replicas, len(train)
    scoring = objective(config, train, Extras())
    trial = trainer(config, network, scoring, devices, paces.resolve(config, replicas, examples))
    batch = auto_batch.find(config, trial, hosts, examples, len(train.class_names))
    del trial
    gc.collect()
    found = config.replace(global_batch_size=batch, auto_batch_size=False)
    return paces.resolve(found, replicas, examples)


def calibration_batches(config: Config, step: Step, pace: Pace) -> int:
    """Returns how many batches to take BatchNorm statistics from before a validation.

    By default none, unless an epoch is so short that over 1% of the running averages predates it.
    """
    momentum = step.largest_momentum(config.epochs)
    if momentum is None:
        return 0
    if config.batch_norm_batches is not None:
        return config.batch_norm_batches
    if momentum**pace.steps_per_epoch <= _STALE_SHARE:
        return 0
    batches = max(-(-_CALIBRATION_IMAGES // pace.global_batch_size), pace.steps_per_epoch // 50)
    return min(batches, pace.steps_per_epoch)
