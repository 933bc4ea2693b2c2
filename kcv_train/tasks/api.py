"""`kcv_train.train_task`: checks a task, settles the backend, then loads and calls its runner."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from kcv_train.config import SETTINGS, Config, ignored
from kcv_train.errors import UsageError, did_you_mean
from kcv_train.runs.origin import Origin
from kcv_train.runtime import backend, cluster
from kcv_train.training.workloads.multi_loss.task import Measure, Task, named

if TYPE_CHECKING:
    from kcv_train.training.result import Run

#: The fields of `Config` that mean something without images and classes.
TASK_SETTINGS = (
    "optimizer", "momentum", "nesterov", "weight_decay", "weight_decay_mode", "clip_norm",
    "decay_norms_and_biases", "gradient_accumulation_steps", "ema_decay", "seed",
    "backend", "gpus", "strategy", "use_xla", "use_mixed_precision", "precision",
    "sync_batch_norm", "virtual_devices", "coordinator_address", "num_processes", "process_id",
    "run_dir", "fresh", "backup_path", "tensorboard_path", "histograms", "log_every_steps",
    "report", "checkpoint_every_steps", "checkpoint_every_minutes", "keep_checkpoints",
    "keep_every_hours", "keep_every_epochs",
)  # fmt: skip


def train_task(
    *,
    model: Callable[[], Any],
    losses: Any,
    data: Any,
    steps: int,
    metrics: Any = None,
    evaluation: Mapping[str, Any] | None = None,
    steps_per_epoch: int = 1000,
    learning_rate: Any = 1e-3,
    summaries: Measure | None = None,
    callbacks: Sequence[Any] = (),
    name: str = "task",
    **settings: Any,
) -> "Run":
    """Trains any model on named losses, or resumes the run that an earlier, identical call began.

    Args:
        model: Returns a Keras model. It is called on each batch, or on those entries of it that
            its inputs are named after.
        losses: Name -> `loss(batch, outputs)`, or a pair of that and its weight: a number or a
            function of the step. Or a function that returns this dictionary.
        data: A `tf.data.Dataset` of dictionaries, batched over all devices; it is repeated. Or a
            function of a step that returns the endless batches from that step on.
        steps: Batches to train on.
        metrics: Name -> `metric(batch, outputs)`, or a function that returns this dictionary.
        evaluation: Name -> a finite dataset like `data`. Each is scored after every epoch.
        steps_per_epoch: Steps between evaluations.
        learning_rate: A number or a Keras schedule. It is never scaled.
        summaries: `summaries(batch, outputs)` returns name -> a scalar, a batch of pictures or
            values for a histogram, for TensorBoard.
        callbacks: Keras callbacks, as for `train`.
        name: Names the run folders: runs/NAME, NAME2, ...
        **settings: `Config`'s settings for the optimizer (Adam by default), the hardware and the
            run's files.

    Returns:
        The run, whose `model` is the final one. Its folder also holds `saved_model/`.
    """
    origin = _origin(name, steps, settings)
    task = Task(
        model=model,
        losses=losses,
        metrics=metrics,
        data=data,
        steps=steps,
        steps_per_epoch=steps_per_epoch,
        evaluation=evaluation or {},
        learning_rate=learning_rate,
        summaries=summaries,
    )
    return start(origin, task, settings, callbacks)


def _origin(name: str, steps: int, settings: Mapping[str, Any]) -> Origin:
    named({name: None}, "name")
    shown = "".join(f"{k}={v!r}, " for k, v in {"name": name, "steps": steps, **settings}.items())
    return Origin(name, f"kcv_train.train_task({shown}...)")


def start(
    origin: Origin, task: Task, given: Mapping[str, Any], callbacks: Sequence[Any] = ()
) -> "Run":
    """`train_task` for a recipe, which has a command of its own. `given` are the settings."""
    task = task.checked()
    for key in given.keys() - set(TASK_SETTINGS):
        hint = " It is for classifiers." if key in SETTINGS else did_you_mean(key, TASK_SETTINGS)
        raise UsageError(f"A multi-loss task has no setting `{key}`.{hint}")
    config = Config(
        optimizer="adam",
        histograms=True,
        learning_rate_schedule="Constant",
        epochs=math.ceil(task.steps / task.steps_per_epoch),
    ).replace(**given)
    ignored.mention_idle(config, given)
    among = cluster.find(config, os.environ, backend.settle(config))
    from kcv_train.training.workloads.multi_loss import task_workload

    return task_workload.run(origin, config, task, list(callbacks), among)
