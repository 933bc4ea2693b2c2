"""One call of `fit()`: its callbacks, what a checkpoint holds, and saving on an interrupt."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from kcv_train.data.pipeline.damage import Damage
from kcv_train.errors import UsageError, advising_on_memory
from kcv_train.training import resume, storage
from kcv_train.training.callbacks.callback_list import Callbacks
from kcv_train.training.callbacks.checkpointer import Checkpointer
from kcv_train.training.callbacks.epoch_files import History
from kcv_train.training.callbacks.interrupts import Interrupted, Interrupts
from kcv_train.training.callbacks.progress import Progress
from kcv_train.training.callbacks.tensorboard import Summaries
from kcv_train.training.callbacks.timer import Clock
from kcv_train.training.callbacks.watchdog import Watchdog
from kcv_train.training.engine.trainer import Trainer
from kcv_train.training.job import Job
from kcv_train.training.tools import dry_run
from kcv_train.utils import log

Callback: TypeAlias = keras.callbacks.Callback


class Fitting:
    """The part of training that is the same for a classifier and for any other task.

    Args:
        damage: The unreadable records of each split, by its name.
        streamed: Whether the data is the user's own `tf.data.Dataset`, whose errors are theirs.
    """

    def __init__(
        self, job: Job, trainer: Trainer, damage: Mapping[str, Damage], streamed: bool
    ) -> None:
        self._job, self._trainer, self.damage, self._streamed = job, trainer, damage, streamed
        config, pace, folder, position = job.config, job.pace, job.folder, job.start.position
        self.clock = Clock(trainer, position, pace)
        self.interrupts = Interrupts(job.hosts)
        self.progress = Progress(trainer, self.clock, position, pace, config, job.steps)
        self.summaries = Summaries(
            trainer, self.clock, position, pace, folder.tensorboard, job.writer, config.histograms
        )
        self.dry_run = dry_run.DryRun(self.clock, job.hosts)
        self._checkpointer = Checkpointer(trainer, position, config, folder.checkpoints, job.writer)

    def begin(self) -> bool:
        """Restores the checkpoint, if any, and marks the run as live. Tells if steps are left."""
        job, position = self._job, self._job.start.position
        if checkpoint := job.start.checkpoint:
            resume.announce(job.config, checkpoint, position, job.record)
            steps = position.step - position.epoch * job.pace.steps_per_epoch
            self._trainer.restore(checkpoint.arrays, max(steps, 0))
            for name, damage in self.damage.items():
                damage.add(checkpoint.state["damaged"][name])
        if job.hosts.is_chief:
            storage.remove(job.folder.path("results.json"))
            storage.remove(job.folder.path("report.html"))
            storage.write(job.folder.path("config.json"), json.dumps(job.record, indent=2).encode())
        return position.epoch < job.config.epochs and not position.stopped_early

    def fit(
        self,
        batches: tf.data.Dataset,
        first: Sequence[Callback],
        stateful: Sequence[Callback],
        outputs: Callback | None,
        **validation: Any,
    ) -> None:
        """`first` must hold `clock`. `outputs` writes each epoch's files, on the chief."""
        job, trainer, position = self._job, self._trainer, self._job.start.position
        config, per_epoch = job.config, job.pace.steps_per_epoch
        shape = {"epochs": config.epochs, "steps": per_epoch}
        if config.dry_run:
            shape = {"epochs": 1, "steps": dry_run.MOST_STEPS}
        ahead = config.dry_run * (config.epochs - 1)  # A dry run tries the costliest stage.
        thaw = keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda epoch, _: trainer.enter(epoch + ahead)
        )
        last: list[Callback] = [History(position, per_epoch, job.steps)]
        if job.hosts.is_chief:
            last += [self.progress, self.summaries, outputs, self._checkpointer]
        callbacks = Callbacks(
            first=[thaw, *first, Watchdog(trainer, list(self.damage.values()), job.steps)],
            stateful=stateful,
            last=[*last, *([self.dry_run] if config.dry_run else []), self.interrupts],
            model=trainer,
            verbose=0,
            **shape,
        )
        if job.start.checkpoint:
            callbacks.set_state(job.start.checkpoint.state["callbacks"])
        self._checkpointer.state = lambda: {
            "record": job.record,
            "position": dataclasses.asdict(position),
            "callbacks": callbacks.get_state(),
            "damaged": {name: sorted(damage.records) for name, damage in self.damage.items()},
        }
        try:
            with self.interrupts.listening(), self.explained():
                try:
                    trainer.fit(
                        batches,
                        epochs=shape["epochs"],
                        initial_epoch=position.epoch,
                        steps_per_epoch=shape["steps"],
                        callbacks=callbacks,
                        shuffle=False,
                        **validation,
                    )
                except Interrupted as interrupted:
                    self._save_and_say_how_to_resume()
                    raise interrupted.for_the_caller() from None
        finally:
            trainer.calibration = None
            self.progress.clear()
            self.summaries.close()

    def explained(self) -> contextlib.AbstractContextManager[None]:
        return explained(self._job.pace.global_batch_size, self._streamed)

    def _save_and_say_how_to_resume(self) -> None:
        job = self._job
        if job.hosts.is_chief:
            self._checkpointer.save()
            job.writer.wait()
        job.hosts.largest(0)  # No host leaves before the checkpoint is whole.
        change = f", with --run_dir {job.folder.dir} in place of --fresh" * job.config.fresh
        log.info(
            f"Stopped and saved at step {job.start.position.step} in {job.folder.dir}. "
            f"To resume, repeat the command{change}."
        )


@contextlib.contextmanager
def explained(batch_size: int, streamed: bool) -> Iterator[None]:
    """Shortens the backend errors that a user's mistake causes."""
    advice = (
        f"A batch of {batch_size} does not fit in device memory. Lower --batch_size, or give "
        "--batch_size auto; --gradient_accumulation_steps can make up the difference. A smaller "
        "--image_size or model, or --use_mixed_precision, also needs less."
    )
    try:
        with advising_on_memory(advice):
            yield
    except tf.errors.OpError as error:
        if not streamed or "Iterator" not in str(error):
            raise
        cause = re.sub(r"\{\{.*?\}\}|\s*\[\[.*", "", error.message, flags=re.DOTALL)
        raise UsageError(
            f"Mend your tf.data.Dataset and repeat the call. It failed: {cause.strip()}"
        ) from error
