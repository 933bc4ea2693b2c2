"""The stages of a classifier's run, from settled settings to a saved model."""

import functools
import json
from collections.abc import Callable

import tensorflow as tf

from kcv_train.augment.draws import Deferred
from kcv_train.config import Config
from kcv_train.data.check.checker import quick_check
from kcv_train.data.pipeline.batches import Pipeline
from kcv_train.data.splits.opening import open_splits
from kcv_train.data.splits.types import Split, Splits, StreamStore
from kcv_train.errors import advising_on_memory
from kcv_train.inference import temperature_scaling
from kcv_train.inference.outputs import Predictions
from kcv_train.models import model_settings
from kcv_train.reporting import page, report_data
from kcv_train.runs import model_file, record
from kcv_train.runs.file_names import RESULTS_VERSION
from kcv_train.runs.origin import Origin
from kcv_train.runtime import cluster
from kcv_train.training import assembly, learning_rate, plan, progressive, storage
from kcv_train.training import job as jobs
from kcv_train.training.callbacks.epoch_files import Outputs, columns, read_history
from kcv_train.training.callbacks.progress import scores
from kcv_train.training.engine.trainer import Trainer
from kcv_train.training.fitting import Fitting
from kcv_train.training.job import Job
from kcv_train.training.result import Run
from kcv_train.training.tools import dry_run
from kcv_train.training.tools.linear_probe import Probe
from kcv_train.training.workloads.classification.validation import Validation
from kcv_train.utils import log

#: What is left of the training pipeline in a run that only probes.
_UNAUGMENTED = dict(
    crop_style="none", horizontal_flip=False, vertical_flip=False, rot90=False, color_jitter=0,
    hue_jitter=0, pca_lighting=0, randaugment_rounds=0, random_erasing=0, cutmix_alpha=0,
    mixup_alpha=0, cache="none",
)  # fmt: skip


def run(
    origin: Origin, config: Config, extras: assembly.Extras, among: cluster.Cluster | None
) -> Run:
    peers, hardware = jobs.connect(
        config, extras.callbacks, not learning_rate.on_plateau(config), among
    )
    config = model_settings.settle(config, extras.model)
    splits = open_splits(config)
    findings = quick_check(splits)
    planned = plan.resolve(config, hardware.plan.replicas, len(splits.train))
    wanted = record.describe(origin, config, record.about(splits), hardware, planned)
    with advising_on_memory(assembly.TOO_LARGE), hardware.in_effect():
        network = assembly.network(config, splits.train, extras, hardware)
        objective = assembly.objective(config, splits.train, extras)
    with jobs.opened(config, wanted, peers, extras.choose_folder) as job:
        predictions = None
        if not job.start.results:
            with advising_on_memory(assembly.TOO_LARGE), hardware.in_effect():
                if config.auto_batch_size and not job.start.checkpoint:
                    job = job.at(
                        assembly.fitted_pace(config, network, splits.train, hardware, peers)
                    )
                trainer = assembly.trainer(config, network, objective, hardware, job.pace)
                stages = _Stages(job, trainer, splits, extras)
                stages.train(findings)
                predictions = stages.finish()
        return _collect(job, predictions)


class _Stages:
    def __init__(self, job: Job, trainer: Trainer, splits: Splits, extras: assembly.Extras) -> None:
        self._job, self._trainer, self._splits, self._extras = job, trainer, splits, extras
        self._sizes = progressive.stages(job.config)
        config = job.config.replace(image_size=self._sizes[-1].size)
        if config.probe and config.epochs == 1:
            config = job.config.replace(**_UNAUGMENTED)
        self._train = self._pipeline(splits.train, config)
        self._validation = self._pipeline(splits.validation, job.config)
        self._listener = Validation(trainer, splits.validation, job.hosts.count)
        self._outputs = Outputs(job, trainer, self._listener) if job.hosts.is_chief else None

    def _pipeline(self, split: Split, config: Config) -> Pipeline:
        batch, hosts = self._job.pace.global_batch_size, self._job.hosts
        return Pipeline(split, config, batch, host=hosts.index, hosts=hosts.count)

    def train(self, findings: list[str]) -> None:
        job, trainer, splits = self._job, self._trainer, self._splits
        config, position = job.config, job.start.position
        log.info(
            f"Training {config.model_name} ({trainer.network.count_params():,} parameters) in "
            f"{job.folder.dir}: up to {config.epochs} epoch{'s' * (config.epochs > 1)} of "
            f"{job.pace.steps_per_epoch} steps, batch {job.pace.global_batch_size}, "
            f"peak rate {job.pace.learning_rate:g}."
        )
        damage = {"train": self._train.damage, "validation": self._validation.damage}
        streamed = [isinstance(s.store, StreamStore) for s in (splits.train, splits.validation)]
        fitting = Fitting(job, trainer, damage, any(streamed))
        fitting.progress.show_epoch = self._extras.show_epoch or fitting.progress.show_epoch
        if fitting.begin():
            if position.step and streamed[0]:
                log.warn("This data cannot seek: all else is restored, but its order is not exact.")
            self._fit(fitting, findings)
        if position.epoch < config.epochs and not config.dry_run:
            log.info(f"Stopped early, after epoch {position.epoch}.")

    def _fit(self, fitting: Fitting, findings: list[str]) -> None:
        job, trainer, augment = self._job, self._trainer, self._extras.augment
        config, steps = job.config, self._validation.evaluation_steps
        norm_batches = assembly.calibration_batches(config, trainer.step, job.pace)
        forward_steps = norm_batches + steps
        if config.dry_run:
            norm_batches, steps = min(norm_batches, 1), min(steps, dry_run.VALIDATION_STEPS)
        probing = config.probe and not (config.dry_run and config.epochs > 1)
        start = max(job.start.position.step, job.pace.steps_per_epoch * probing)
        on_host = functools.cache(lambda first: self._train.training(first, augment))
        if norm_batches:
            trainer.calibration = on_host(0).take(norm_batches)
        with fitting.explained():
            self._show(lambda: on_host(start), findings)
        probe = [Probe(job, trainer, fitting, self._splits.train)] if probing else []
        fitting.fit(
            self._batches(start, on_host),
            first=[fitting.clock, *probe, self._listener],
            stateful=[*learning_rate.callbacks(config), *self._extras.callbacks],
            outputs=self._outputs,
            validation_data=self._validation.evaluation(),
            validation_steps=steps,
        )
        if config.dry_run:
            print(fitting.dry_run.estimate(config, job.pace, forward_steps), flush=True)

    def _batches(self, start: int, on_host: Callable[[int], tf.data.Dataset]) -> tf.data.Dataset:
        """`on_host` gives the full-sized, fully augmented batches from a step on."""
        deferred = self._trainer.devices.plan.augment_on == "device"
        stages = self._sizes
        if self._job.config.dry_run:  # It tries the costliest size.
            stages = [progressive.Stage(stages[-1].size, 0)]
        if len(stages) > 1:
            told = (f"{h}x{w} from epoch {first + 1}" for (h, w), first in stages)
            log.info(f"Training images are {', '.join(told)}.")

        def batches(size: progressive.Size, first: int) -> tf.data.Dataset:
            if size == stages[-1].size and not deferred:
                return on_host(first)
            return self._train.shrunk(size).training(first, self._extras.augment, deferred)

        joined = progressive.joined(stages, self._job.pace.steps_per_epoch, start, batches)
        if isinstance(joined.element_spec[0], Deferred):
            log.info("Augmentation runs on the device; --augment_on host keeps it on the CPU.")
        return joined

    def _show(self, batches: Callable[[], tf.data.Dataset], findings: list[str]) -> None:
        job, names = self._job, self._splits.train.class_names
        shown = job.start.position.step and storage.exists(job.folder.path("augmented.png"))
        if job.config.report and job.hosts.is_chief and not shown:
            images, labels, _ = next(batches().as_numpy_iterator())
            report_data.at_start(job.folder.dir, images, labels, names, self._splits, findings)

    def finish(self) -> Predictions | None:
        """Calibrates the best model, scores it on any test split, and marks the run as finished."""
        job, folder = self._job, self._job.folder
        best = job.hosts.bytes_from_chief(self._best_model)
        note, test = model_file.note_of(best) or {}, None
        damaged = self._train.damage.names + self._validation.damage.names
        predictions = self._outputs.best_predictions if self._outputs else None
        unscored = job.hosts.from_chief(lambda: predictions is None)
        testing = self._splits.test and not job.config.dry_run
        if unscored or testing:
            with self._trainer.averaged():  # `evaluate` uses the averages, if there are any.
                model_file.load_weights(self._trainer.network, best)
        if unscored:
            self._evaluate(self._validation, self._listener)
            predictions = self._listener.latest()
        if self._splits.test and testing:
            pipeline = self._pipeline(self._splits.test, job.config)
            listener = Validation(self._trainer, self._splits.test, job.hosts.count)
            test, damaged = self._evaluate(pipeline, listener), damaged + pipeline.damage.names
        damaged = sorted({name for names in job.hosts.gather(damaged) for name in names})
        if damaged:
            log.warn(f"{len(damaged)} unreadable images were skipped; results.json names them.")
        if job.hosts.is_chief and predictions:
            temperature, why = temperature_scaling.fit_temperature(predictions)
            calibrated = model_file.with_note(best, {**note, "temperature": temperature})
            storage.write(folder.path("best.keras"), calibrated)
            if job.config.report:
                report_data.at_end(
                    folder.dir, self._splits.validation, predictions, temperature, why
                )
            results = {
                "format_version": RESULTS_VERSION,
                "best": note["metrics"],
                "test": test,
                "temperature": temperature,
                "temperature_note": why,
                "damaged": damaged,
            }
            storage.write(folder.path("results.json"), json.dumps(results, indent=2).encode())
        return predictions

    def _evaluate(self, pipeline: Pipeline, listener: Validation) -> dict[str, float]:
        batches, steps = pipeline.evaluation(), pipeline.evaluation_steps
        logs = self._trainer.evaluate(
            batches, steps=steps, callbacks=[listener], verbose=0, return_dict=True
        )
        pipeline.damage.check()
        return {**logs, **listener.exact()}

    def _best_model(self) -> bytes:
        job, path = self._job, self._job.folder.path("best.keras")
        job.writer.wait()
        if model_file.note_of(best := storage.read(path)) is None:
            log.warn("best.keras is missing or damaged; the last epoch's model takes its place.")
            self._outputs = Outputs(job, self._trainer, None)
            self._outputs.on_epoch_end(job.start.position.epoch - 1)
            job.writer.wait()
            best = storage.read(path)
        return best or b""


def _collect(job: Job, predictions: Predictions | None) -> Run:
    """Reads the finished run back from its folder, and says where everything is."""
    folder = job.folder
    model, table, results = (job.read(n) for n in ("best.keras", "metrics.csv", "results.json"))
    finished = Run(
        lambda: model_file.load(model),
        columns(read_history(table)),
        folder.dir,
        job.record["class_names"],
        json.loads(results),
        predictions,
    )
    if not job.hosts.is_chief:
        return finished
    if job.config.report:
        page.write_safely(folder.dir)
    if not job.config.dry_run:
        if not storage.exists(folder.weights):  # Its path may be a new one.
            storage.write(folder.weights, model_file.weights_bytes(finished.model, folder.weights))
        best, test = finished.results["best"], finished.results["test"]
        validation = {name: value for name, value in best.items() if name.startswith("val_")}
        print(f"Best epoch: {best['epoch']}  {scores(validation)}")
        if test:
            print(f"Test split: {scores(test)}")
        print(f"Model: {folder.path('best.keras')}\nWeights: {folder.weights}", flush=True)
        if storage.exists(folder.path("report.html")):
            print(f"Report: {folder.path('report.html')}", flush=True)
    return finished
