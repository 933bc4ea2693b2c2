"""The stages that every kind of run begins with: its devices, its folder and where it starts."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from kcv_train.config import Config
from kcv_train.errors import RunError
from kcv_train.runs import record, run_folder
from kcv_train.runs.record import Record
from kcv_train.runtime import cluster, devices, hosts
from kcv_train.training import plan, resume, storage
from kcv_train.training.callbacks import callback_list
from kcv_train.training.plan import Pace
from kcv_train.utils import log


@dataclasses.dataclass(frozen=True)
class Job:
    """All that is settled before training starts."""

    config: Config
    hosts: hosts.Hosts
    plan: Pace
    record: Record
    folder: run_folder.RunFolder
    writer: storage.Writer
    start: resume.Start

    @property
    def steps(self) -> int:
        """Of the whole run. A multi-loss task's last epoch may be short."""
        whole_epochs = self.config.epochs * self.pace.steps_per_epoch
        return self.record.get("task", {}).get("steps", whole_epochs)

    def at(self, pace: Pace) -> "Job":
        """Returns the job with another pace, before its first step."""
        record = {**self.record, "resolved": dataclasses.asdict(pace)}
        return dataclasses.replace(self, pace=pace, record=record)

    def read(self, name: str) -> bytes:
        """Gives every host a file of the chief's run folder."""

        def read() -> bytes:
            if (data := storage.read(self.folder.path(name))) is None:
                raise RunError(f"{self.folder.path(name)} is missing. Start again with --fresh.")
            return data

        return self.hosts.bytes_from_chief(read)


def connect(
    config: Config, callbacks: Sequence[Any], rate_is_scheduled: bool, among: cluster.Cluster | None
) -> tuple[hosts.Hosts, devices.Devices]:
    run_folder.require_usable_paths(config)
    callback_list.require_callbacks(callbacks, rate_is_scheduled)
    devices.prepare(config)
    keras.utils.set_random_seed(config.seed)  # Hosts need one seed before they meet.
    peers = hosts.join(among)
    hardware = devices.find(config, peers.count)
    place = peers.from_chief(lambda: hardware.plan.augment_on)  # Hosts must compile one program.
    hardware = dataclasses.replace(
        hardware, plan=dataclasses.replace(hardware.plan, augment_on=place)
    )
    log.info(f"Hardware: {hardware.plan.summary}.")
    if hardware.plan.warning:
        log.warn(hardware.plan.warning)
    return peers, hardware


@contextlib.contextmanager
def opened(
    config: Config,
    wanted: Record,
    peers: hosts.Hosts,
    choose: Callable[[Config, Record], str] | None = None,
) -> Iterator[Job]:
    """Holds the folder of the run that `wanted` describes, new or begun earlier."""
    record.require_agreement(wanted, peers)
    with contextlib.ExitStack() as stack:

        def claim() -> dict[str, str]:
            folder = run_folder.at((choose or run_folder.choose)(config, wanted), config)
            if config.dry_run:  # It tries the real places, and saves where no real run looks.
                folder.make()
                folder = run_folder.at(folder.dir, Config())
            stack.enter_context(folder.claimed())
            return dataclasses.asdict(folder)

        folder = run_folder.RunFolder(**peers.from_chief(claim))
        start = resume.find(config, wanted, folder, peers)
        if start.checkpoint:
            wanted["resolved"] = start.checkpoint.state["record"]["resolved"]
        planned = Pace(**wanted["resolved"])
        config = config.replace(progressive_epochs=planned.progressive_epochs)
        plan.require_shareable(planned, wanted["hardware"]["replicas"])
        if start.results:
            more = "More steps continue" if "task" in wanted else "A larger --epochs continues"
            log.info(
                f"The run in {folder.dir} has already finished, so there is nothing to train. "
                f"{more} it; --fresh starts another."
            )
        writer = stack.enter_context(contextlib.closing(storage.Writer(folder.has_remote_files)))
        yield Job(config, peers, planned, wanted, folder, writer, start)
