"""A classifier's part of each stage of a run."""

import dataclasses
import gc
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from kcv_train.config import Config
from kcv_train.data.check.checker import quick_check
from kcv_train.data.pipeline.batches import Pipeline
from kcv_train.data.pipeline.damage import Damage
from kcv_train.data.splits.opening import identity, open_splits
from kcv_train.data.splits.types import IndexedStore, Split, StreamStore
from kcv_train.errors import UsageError
from kcv_train.inference import temperature_scaling
from kcv_train.models import creation, model_settings
from kcv_train.reporting import headline, report_data
from kcv_train.runs import file_names, model_file, record
from kcv_train.runs.history import Row
from kcv_train.runs.record import ResolvedSettings, Results
from kcv_train.runtime import backend
from kcv_train.runtime.devices import Devices
from kcv_train.runtime.hosts import Hosts
from kcv_train.training import learning_rate, plan
from kcv_train.training.callbacks.callback_list import require_callbacks
from kcv_train.training.callbacks.progress import scores
from kcv_train.training.choices import Chooser
from kcv_train.training.distillation import unlabeled
from kcv_train.training.distillation.distiller import Distiller
from kcv_train.training.engine.assembly import build_trainer
from kcv_train.training.engine.step import Step
from kcv_train.training.engine.trainer import Trainer
from kcv_train.training.fitting import Fitting
from kcv_train.training.job import Job
from kcv_train.training.plan import TrainingPlan
from kcv_train.training.request import UserCode
from kcv_train.training.result import Run
from kcv_train.training.tools import auto_batch
from kcv_train.training.tools.dry_run import DryRun
from kcv_train.training.tools.linear_probe import LinearProbe
from kcv_train.training.training_feed import TrainingFeed
from kcv_train.training.workloads.classification.best_model import BestModel
from kcv_train.training.workloads.classification.class_objective import ClassificationObjective
from kcv_train.training.workloads.classification.validation import Validation
from kcv_train.training.workloads.workload import Workload
from kcv_train.utils import fs, log
from kcv_train.utils.text import plural

#: Every batch has dense labels and logits, and the last layer a column, for each.
MOST_CLASSES = 100_000
_BATCH_NORM_IMAGES = 256
_STALE_FRACTION = 0.01


class ClassifierWorkload(Workload):
    def __init__(
        self,
        code: UserCode,
        chooser: Chooser,
        config: Config,
        hosts: Hosts,
        devices: Devices,
    ) -> None:
        require_callbacks(code.callbacks, not learning_rate.on_plateau(config))
        self._code, self._hosts, self._devices = code, hosts, devices
        config = model_settings.resolve(config, code.model)
        splits = open_splits(config)
        if (classes := len(splits.train.class_names)) > MOST_CLASSES:
            raise UsageError(
                f"The data has {classes:,} classes, and training takes at most {MOST_CLASSES:,}. "
                "If those are not the labels, give --label_column or --label_pattern."
            )
        pixel_range = config.pixel_range or splits.train.store.scaled_from
        replicas = devices.plan.replicas
        config = config.replace(pixel_range=pixel_range)
        more = (
            unlabeled.find(config.unlabeled_data, splits, pixel_range)
            if config.unlabeled_data
            else None
        )
        examples = len(splits.train) + (more.size if more else 0)
        self._chosen = chooser.choices(config, splits.train, examples, hosts, replicas)
        self.config = config = config.replace(**self._chosen)
        if "class_names" in self._chosen:
            splits = splits.with_classes(tuple(self._chosen["class_names"]))
        self.splits = splits
        self._findings = quick_check(splits, config)
        self._named = {"train": splits.train, "validation": splits.validation}
        self._distiller = None if config.teacher is None else Distiller(config, splits, more)
        read = self._named | ({"train": self._distiller.split} if self._distiller else {})
        self.damage = {k: Damage(split, config.max_damaged_fraction) for k, split in read.items()}
        self.streams = any(isinstance(split.store, StreamStore) for split in self._named.values())
        self.resolved = plan.resolve(config, replicas, examples)
        with devices.in_effect():
            keras.utils.set_random_seed(config.seed)
            with devices.strategy.scope(), backend.quick_initializers():
                names, multi_label = splits.train.class_names, splits.train.multi_label
                self.network = creation.create(config, names, multi_label, code.model)
            self.objective = self._objective(code)
        if self._distiller:
            mode = self._distiller.mode(self.network, devices)
            self.resolved = dataclasses.replace(self.resolved, teacher_mode=mode)
        self._examples = examples
        self._best: BestModel | None = None

    def _objective(self, code: UserCode) -> ClassificationObjective:
        config, train = self.config, self.splits.train
        return ClassificationObjective(
            len(train.class_names),
            train.multi_label,
            config.label_smoothing,
            code.loss,
            code.metrics,
            binary=config.binary_cross_entropy,
            features=config.probe,
            soft_loss=self._distiller.soft_loss if self._distiller else None,
            training_sizes=[stage.size for stage in plan.Phases.of(config).sizes],
        )

    def pipeline(
        self, split: Split, config: Config, batch_size: int, damage: Damage | None = None
    ) -> Pipeline:
        """Returns this host's part of a split."""
        hosts = self._hosts
        return Pipeline(
            split, config, batch_size, host=hosts.index, hosts=hosts.count, damage=damage
        )

    def describe(self) -> dict[str, Any]:
        train = self.splits.train
        return {
            "automatic": list(self._chosen),
            "class_names": train.class_names,
            "multi_label": train.multi_label,
            "data": {name: identity(split) for name, split in self._named.items()},
            "distillation": self._distiller.digests() if self._distiller else {},
            "random_access": isinstance(train.store, IndexedStore),
        }

    def size_batch(self) -> ResolvedSettings:
        config, train = self.config, self.splits.train
        if not config.auto_batch_size:
            return self.resolved
        planned, objective = plan.make(config, self.resolved), self._objective(UserCode())
        trial = build_trainer(config, self.network, objective, self._devices, planned)
        online = self._distiller if self.resolved.teacher_mode == "online" else None
        batch = auto_batch.find(
            config,
            trial,
            self._hosts,
            self._examples,
            len(train.class_names),
            online.trial_step if online else None,
        )
        del trial
        gc.collect()
        found = config.replace(global_batch_size=batch, auto_batch_size=False)
        resolved = plan.resolve(found, self._devices.plan.replicas, self._examples)
        return dataclasses.replace(resolved, teacher_mode=self.resolved.teacher_mode)

    def announce(self, job: Job) -> None:
        config, planned = self.config, job.plan
        log.info(
            f"Training {config.model_name} ({self.network.count_params():,} parameters) in "
            f"{job.folder.dir}: up to {plural(config.epochs, 'epoch')} of "
            f"{planned.steps_per_epoch} steps, batch {planned.global_batch_size}, "
            f"peak learning rate {planned.learning_rate:g}."
        )
        if job.checkpoint and (epochs := job.checkpoint.record.length) != config.epochs:
            effect = (
                "The learning rate continues from where it was."
                if learning_rate.on_plateau(config)
                else "The warm-up and the decay are recomputed for that length, so the "
                "learning rate jumps to the new curve's value at this step."
            )
            log.info(
                f"The run was set to {epochs} epochs and is now set to {config.epochs}. {effect}"
            )
        if job.state.step and isinstance(self.splits.train.store, StreamStore):
            log.warn("This data cannot seek: all else is restored, but its order is not exact.")

    def fit(self, fitting: Fitting) -> None:
        job, trainer, scope = fitting.job, fitting.trainer, fitting.job.plan.scope
        damage, augment = self.damage["train"], self._code.augment
        if self._distiller:
            feed = self._distiller.feed(job, trainer, damage, augment)
        else:
            feed = TrainingFeed(job, self.splits.train, damage, augment)
        validation = self._evaluation_pipeline(job, "validation")
        first: list[keras.callbacks.Callback] = [fitting.timer]
        start = job.state.step
        if scope.runs_probe:
            first.append(LinearProbe(fitting, feed.split, damage))
            start = max(start, job.plan.steps_per_epoch)
        self._store_augmented_images(job, lambda: feed.on_host(start))
        listener = Validation(trainer, self.splits.validation, job.hosts.count)
        self._best = BestModel(job, trainer, listener) if job.hosts.is_chief else None
        norm_batches = batch_norm_batches(self.config, trainer.step, job.plan)
        taken = min(norm_batches, scope.most_batch_norm_batches)
        fitting.fit(
            feed.batches(start),
            first=[*first, listener],
            stateful=[
                *learning_rate.callbacks(self.config, job.plan.phases),
                *self._code.callbacks,
            ],
            files=self._best,
            last=[DryRun(fitting, norm_batches + validation.evaluation_steps)]
            if scope.is_dry_run
            else [],
            batch_norm_batches=feed.on_host(0).take(taken) if taken else None,
            validation_data=validation.evaluation(),
            validation_steps=min(validation.evaluation_steps, scope.most_validation_batches),
        )

    def _evaluation_pipeline(self, job: Job, name: str) -> Pipeline:
        split = getattr(self.splits, name)
        return self.pipeline(split, self.config, job.plan.global_batch_size, self.damage.get(name))

    def _store_augmented_images(self, job: Job, batches: Callable[[], tf.data.Dataset]) -> None:
        stored = job.state.step and job.folder.has(file_names.AUGMENTED)
        if job.config.report and job.hosts.is_chief and not stored:
            images, labels, _ = next(batches().as_numpy_iterator())
            report_data.at_start(job.folder, images, labels, self.splits, self._findings)

    def finish(self, job: Job, trainer: Trainer) -> Results:
        """Scores the best model on any test split, and fits its temperature."""
        listener = Validation(trainer, self.splits.validation, job.hosts.count)
        keeper = self._best or (BestModel(job, trainer, listener) if job.hosts.is_chief else None)
        test_split = None if job.plan.scope.is_dry_run else self.splits.test
        damaged = [name for each in self.damage.values() for name in each.names]
        with job.devices.in_effect():
            best = job.hosts.bytes_from_chief(lambda: keeper.read() if keeper else b"")
            self.predictions = keeper.predictions if keeper else None
            unscored = job.hosts.from_chief(lambda: self.predictions is None)
            if unscored or test_split:
                with trainer.averaged():  # `evaluate` uses the averages, if there are any.
                    model_file.load_weights(trainer.network, best)
            if unscored:
                _evaluate(trainer, self._evaluation_pipeline(job, "validation"), listener)
                self.predictions = listener.latest()
            results = self._test(job, trainer, test_split, damaged)
        return {**self._calibrate(job, best), **results} if job.hosts.is_chief else {}

    def refresh(self, job: Job, results: Results, build_trainer: Callable[[], Trainer]) -> Results:
        split, scored = self.splits.test, results.get("test_data")
        if split is None:
            if results["test"]:
                log.warn("The test split is gone, so its score is dropped.")
                return {**results, "test": None, "test_data": None}
            return results
        if record.same_split(scored, identity(split)):
            return results
        cause = "has changed" if scored or not results["test"] else "may have changed"
        log.warn(f"The test split {cause} since the run finished, so it is scored again.")
        with job.devices.in_effect():
            trainer = build_trainer()
            with trainer.averaged():
                model_file.load_weights(trainer.network, job.read(file_names.BEST_MODEL))
            return {**results, **self._test(job, trainer, split, results["damaged"])}

    def _test(self, job: Job, trainer: Trainer, split: Split | None, damaged: list[str]) -> Results:
        """`damaged` are the unreadable images of the other splits."""
        results: Results = {"test": None, "test_data": None}
        if split:
            pipeline = self._evaluation_pipeline(job, "test")
            test = _evaluate(trainer, pipeline, Validation(trainer, split, job.hosts.count))
            results = {"test": test, "test_data": identity(split)}
            damaged = [*damaged, *pipeline.damage.names]
        damaged = sorted({name for names in job.hosts.gather(damaged) for name in names})
        if damaged:
            log.warn(f"{len(damaged)} unreadable images were skipped; results.json names them.")
        return {**results, "damaged": damaged}

    def _calibrate(self, job: Job, best: bytes) -> Results:
        metadata, predictions = model_file.metadata_of(best), self.predictions
        assert metadata and predictions
        temperature, why = temperature_scaling.fit_temperature(predictions)
        best = model_file.with_json(
            best, file_names.METADATA, metadata | {"temperature": temperature}
        )
        fs.write(job.folder.path(file_names.BEST_MODEL), best)
        if job.config.report:
            report_data.at_end(
                job.folder,
                self.splits.validation,
                predictions,
                temperature,
                why,
                job.config.pixel_range,
            )
        return {"best": metadata["metrics"], "temperature": temperature, "temperature_note": why}

    def final_model(self, job: Job) -> Callable[[], keras.Model]:
        data = job.read(file_names.BEST_MODEL)

        def load() -> keras.Model:
            with backend.quick_initializers():
                return model_file.load(data)

        return load

    def summarize(self, job: Job, run: Run) -> None:
        if job.plan.scope.is_dry_run:
            return
        folder, best = job.folder, run.results["best"]
        if not fs.exists(folder.weights):  # Its path may be a new one.
            fs.write(folder.weights, model_file.weights_bytes(run.model, folder.weights))
        validation = {name: value for name, value in best.items() if name.startswith("val_")}
        log.result(f"Best epoch: {best['epoch']}  {scores(validation)}")
        rows = folder.read_history() if job.config.probe else []
        if remark := headline.worse_than_probe(rows, job.record.metric):
            log.warn(remark.replace("`", ""))
        if run.results["test"]:
            log.result(f"Test split: {scores(run.results['test'])}")
        log.result(f"Model: {folder.path(file_names.BEST_MODEL)}\nWeights: {folder.weights}")
        if folder.has(file_names.REPORT):
            log.result(f"Report: {folder.path(file_names.REPORT)}")


def _evaluate(trainer: Trainer, pipeline: Pipeline, listener: Validation) -> Row:
    batches, steps = pipeline.evaluation(), pipeline.evaluation_steps
    logs = trainer.evaluate(batches, steps=steps, callbacks=[listener], verbose=0, return_dict=True)
    pipeline.damage.check()
    return {**logs, **listener.exact()}


def batch_norm_batches(config: Config, step: Step, planned: TrainingPlan) -> int:
    """Returns how many batches to take BatchNorm statistics from before a validation.

    By default none, unless epochs are so short that the moving averages lag behind the weights:
    when earlier epochs still make up over 1% of them.
    """
    momentum = step.largest_momentum(config.epochs)
    if momentum is None:
        return 0
    if config.batch_norm_batches is not None:
        return config.batch_norm_batches
    if momentum**planned.steps_per_epoch <= _STALE_FRACTION:
        return 0
    batches = max(
        -(-_BATCH_NORM_IMAGES // planned.global_batch_size), planned.steps_per_epoch // 50
    )
    return min(batches, planned.steps_per_epoch)
