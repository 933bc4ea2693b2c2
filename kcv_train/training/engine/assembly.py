"""Builds the trainer around a network."""

from typing import Any

import keras

from kcv_train.config import Config
from kcv_train.runtime.devices import Devices
from kcv_train.training import learning_rate
from kcv_train.training.engine import optimizers, param_groups
from kcv_train.training.engine.objective import Objective
from kcv_train.training.engine.step import Step
from kcv_train.training.engine.trainer import Trainer
from kcv_train.training.engine.updater import Updater
from kcv_train.training.plan import TrainingPlan

TOO_LARGE = "The model does not fit in device memory. Use a smaller model, image or --batch_size."


def build_trainer(
    config: Config,
    network: keras.Model,
    objective: Objective,
    devices: Devices,
    plan: TrainingPlan,
    learning_rate_override: Any = None,
) -> Trainer:
    """`learning_rate_override`, a number or a schedule, replaces the settings' learning rate."""
    hardware, groups = devices.plan, param_groups.assign(network, config, plan)
    with devices.strategy.scope():
        schedule = (
            learning_rate_override or learning_rate.schedule(config, plan) or plan.learning_rate
        )
        optimizer = optimizers.build(config, schedule)
        scale_loss = hardware.precision == "mixed_float16"
        updater = Updater(network, optimizer, groups.weights, config, scale_loss)
    # Only the chosen backend's trainer can be imported.
    if hardware.backend == "jax":
        from kcv_train.training.engine.jax_trainer import JaxTrainer

        step = Step(network, objective, updater, groups, plan.global_batch_size, replicas=1)
        return JaxTrainer(network, step, devices)
    from kcv_train.training.engine.tensorflow_trainer import TensorFlowTrainer

    step = Step(network, objective, updater, groups, plan.global_batch_size, hardware.replicas)
    return TensorFlowTrainer(network, step, devices, config.sync_batch_norm)
