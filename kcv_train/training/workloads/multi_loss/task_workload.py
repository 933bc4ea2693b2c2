"""The stages of a task's run, from its description to a SavedModel."""

import json
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kcv_train.config import Config
from kcv_train.errors import RunError, UsageError, reason
from kcv_train.exporting.formats import saved_model
from kcv_train.reporting import page
from kcv_train.runs import model_file, record
from kcv_train.runs.file_names import RESULTS_VERSION
from kcv_train.runs.origin import Origin
from kcv_train.runtime import cluster
from kcv_train.training import assembly, storage
from kcv_train.training import job as jobs
from kcv_train.training.callbacks.epoch_files import columns, metrics_csv, read_history
from kcv_train.training.callbacks.progress import scores
from kcv_train.training.engine.trainer import Trainer
from kcv_train.training.fitting import Fitting
from kcv_train.training.job import Job
from kcv_train.training.plan import Pace, require_an_update
from kcv_train.training.result import Run
from kcv_train.training.workloads.multi_loss import task_checks
from kcv_train.training.workloads.multi_loss.task import Task
from kcv_train.training.workloads.multi_loss.task_data import EvaluationData, TrainingData
from kcv_train.training.workloads.multi_loss.task_objective import Losses, call, inputs_of
from kcv_train.utils import log


def run(
    origin: Origin, config: Config, task: Task, own: Sequence[Any], among: cluster.Cluster | None
) -> Run:
    require_an_update(config, task.steps)
    peers, hardware = jobs.connect(config, own, callable(task.learning_rate), among)
    data, replicas = TrainingData(task.data, peers), hardware.plan.replicas
    if data.batch_size % replicas:
        raise UsageError(
            f"Batches of {data.batch_size} cannot be shared among {replicas} devices. Batch "
            f'`data` by a multiple of {replicas}, or give strategy="single".'
        )
    sets = {name: EvaluationData(name, s, peers, replicas) for name, s in task.evaluation.items()}
    with hardware.in_effect():
        with hardware.strategy.scope():
            network = _built(task, config, data.first)
            parts = task.weighted_losses(), task.measures()
        objective = Losses(*parts)
        task_checks.try_out(network, objective, task.summaries, _firsts(data, sets))
    rate = task.learning_rate
    pace = Pace(data.batch_size, float(rate(0) if callable(rate) else rate), task.steps_per_epoch)
    work = _about(task, data, network, objective)
    with jobs.opened(config, record.describe(origin, config, work, hardware, pace), peers) as job:
        if job.start.results:
            model_file.load_weights(network, job.read("last.keras"))
            return _collect(job, network)
        with hardware.in_effect():
            trainer = assembly.trainer(config, network, objective, hardware, pace, rate)
            log.info(
                f"Training {network.count_params():,} parameters in {job.folder.dir}: {task.steps} "
                f"steps of batch {data.batch_size}, evaluated every {task.steps_per_epoch}."
            )
            fitting = Fitting(job, trainer, {}, streamed=True)
            if fitting.begin():
                _fit(job, fitting, _Evaluations(job, trainer, fitting, task, data, sets), data, own)
            with trainer.averaged():
                weights = [trainer.copy_of(weight) for weight in network.weights]
        return _collect(job, _finish(job, task, data, weights))


def _firsts(data: TrainingData, sets: dict[str, EvaluationData]) -> dict[str, Any]:
    return {"train": data.first} | {name: one.first for name, one in sets.items()}


def _built(task: Task, config: Config, batch: dict[str, np.ndarray]) -> keras.Model:
    keras.utils.set_random_seed(config.seed)
    with model_file.quick_initialisers():
        network = task.model()
    if not isinstance(network, keras.Model):
        raise UsageError(f"`model` must return a keras.Model. It returned {network!r}.")
    inputs = inputs_of(network, batch)
    if not network.built:
        network(
            keras.tree.map_structure(
                lambda x: keras.KerasTensor((None, *x.shape[1:]), x.dtype), inputs
            )
        )
    return network


def _about(task: Task, data: TrainingData, network: keras.Model, losses: Losses) -> record.Record:
    """What must stay the same when the run is resumed; `steps` may grow."""
    rate = task.learning_rate
    if callable(rate):
        if not isinstance(rate, keras.optimizers.schedules.LearningRateSchedule):
            raise UsageError(
                f"`learning_rate` is a number or a Keras schedule. Received: {rate!r}."
            )
        rate = [type(rate).__name__, *(f"{float(rate(step)):.4g}" for step in (0, 10**2, 10**4))]
    facts = {
        "steps": task.steps,
        "steps_per_epoch": task.steps_per_epoch,
        "learning_rate": rate,
        "parameters": network.count_params(),
        "batch": {name: value.shape for name, value in data.first.items()},
        "losses and metrics": [metric.name for metric in losses.metrics],
        "first loss weights": {
            k: f"{float(w):.4g}" for k, w in losses.weights_at(np.int32(0)).items()
        },
    }
    return {"class_names": None, "multi_label": False, "random_access": False, "task": facts}


def _fit(
    job: Job, fitting: Fitting, evaluations: "_Evaluations", data: TrainingData, own: Sequence[Any]
) -> None:
    start = job.start.position.step
    if start and not data.seeks:
        log.info(
            f"Reading past {start} batches. The order is exact if the dataset is deterministic; "
            "a function of the step as `data` would skip this wait."
        )
    fitting.fit(data.from_step(start), [evaluations, fitting.clock], own, _Outputs(job))


class _Evaluations(keras.callbacks.Callback):
    """Ends the run at its last step, and adds SET/NAME to each epoch's logs."""

    def __init__(
        self,
        job: Job,
        trainer: Trainer,
        fitting: Fitting,
        task: Task,
        data: TrainingData,
        sets: dict[str, EvaluationData],
    ) -> None:
        super().__init__()
        self._job, self._trainer, self._fitting, self._task = job, trainer, fitting, task
        self._sets, self._position = sets, job.start.position
        self._firsts = _firsts(data, sets)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._position.step == self._task.steps:  # Only the evaluation was cut off.
            self._trainer.steps_to_skip = self._task.steps_per_epoch

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._position.step + 1 == self._task.steps and batch + 1 < self._task.steps_per_epoch:
            self._trainer.stop_training = True

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        trainer, step = self._trainer, self._position.step
        logs["step"] = step
        for name, data in self._sets.items():
            results = trainer.evaluate(
                data.at_step(step), steps=data.steps, verbose=0, return_dict=True
            )
            logs.update({f"{name}/{key}": value for key, value in results.items()})
        objective, write = trainer.step.objective, self._fitting.summaries.write
        assert isinstance(objective, Losses)
        shown = {
            "train": {f"weight_{k}": w for k, w in objective.weights_at(np.int32(step)).items()}
        }
        for name, batch in self._firsts.items() if self._task.summaries else ():
            batch = keras.tree.map_structure(keras.ops.convert_to_tensor, batch)
            with trainer.averaged():
                values = self._task.summaries(batch, call(trainer.network, batch, False))  # type: ignore[misc]
            shown.setdefault(name, {}).update(values)
        for name, values in shown.items() if self._job.hosts.is_chief else ():
            write(name, values, epoch + 1)


class _Outputs(keras.callbacks.Callback):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self._job = job

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        job, history = self._job, self._job.start.position.history
        with self.model.averaged(), storage.explained("a temporary copy of the model"):
            model = model_file.keras_bytes(self.model.network, {"metrics": history[-1]})
        job.writer.write(job.folder.path("last.keras"), model)
        job.writer.write(job.folder.path("metrics.csv"), metrics_csv(history))


def _finish(job: Job, task: Task, data: TrainingData, weights: list[np.ndarray]) -> keras.Model:
    """Returns the final model, built anew on one device in float32, and saves it."""
    network = _built(task, job.config, data.first)
    network.set_weights(weights)
    if job.hosts.is_chief:
        job.writer.wait()
        _export(network, data, job.folder.path("saved_model"))
        results = {"format_version": RESULTS_VERSION, "last": job.start.position.history[-1]}
        storage.write(job.folder.path("results.json"), json.dumps(results, indent=2).encode())
    return network


def _export(network: keras.Model, data: TrainingData, folder: str) -> None:
    """A model that cannot be exported still ends its run: repeating the call would not help."""
    try:
        with storage.explained(folder):
            saved_model.write_plain(network, folder, _signature(network, data))
    except RunError:
        raise
    except Exception as error:  # Whatever the model or the converter raises.
        log.warn(f"No SavedModel could be made ({reason(error)}). The model is in last.keras.")


def _signature(network: keras.Model, data: TrainingData) -> list[Any] | None:
    """A subclassed model declares no inputs, so it is served with the entries that it reads."""
    if inputs_of(network, data.first) is not data.first:
        return None

    def runs_on(names: list[str]) -> bool:
        try:
            network({name: keras.ops.convert_to_tensor(data.first[name][:2]) for name in names})
        except Exception:  # Whatever the model raises for want of an entry.
            return False
        return True

    names = [n for n in data.first if not runs_on([other for other in data.first if other != n])]
    chosen = {n: data.first[n] for n in (names if names and runs_on(names) else data.first)}
    return [{n: tf.TensorSpec((None, *x.shape[1:]), x.dtype, n) for n, x in chosen.items()}]


def _collect(job: Job, network: keras.Model) -> Run:
    history, results = read_history(job.read("metrics.csv")), json.loads(job.read("results.json"))
    if job.hosts.is_chief:
        if job.config.report:
            page.write_safely(job.folder.dir)
        final = {name: value for name, value in history[-1].items() if "/" in name}
        print(f"Step {history[-1]['step']:.0f}  {scores(final or {'loss': history[-1]['loss']})}")
        if storage.exists(job.folder.path("saved_model/saved_model.pb")):
            print(f"SavedModel: {job.folder.path('saved_model')}", flush=True)
    return Run(lambda: network, columns(history), job.folder.dir, [], results)
