"""Works out where a command starts: from nothing, from a checkpoint, or not at all."""

import dataclasses
from typing import Any

from kcv_train.config import Config
from kcv_train.errors import UsageError
from kcv_train.runs import checkpoints, record
from kcv_train.runs.checkpoints import Checkpoint
from kcv_train.runs.file_names import RESULTS_VERSION, require_version
from kcv_train.runs.record import Record
from kcv_train.runs.run_folder import RunFolder
from kcv_train.runs.train_state import Position
from kcv_train.runtime.hosts import Hosts
from kcv_train.training import learning_rate, storage
from kcv_train.utils import log


@dataclasses.dataclass(frozen=True)
class Start:
    """`results` is the content of `results.json` if there is nothing left to do."""

    position: Position
    checkpoint: Checkpoint | None = None
    results: dict[str, Any] | None = None


def find(config: Config, wanted: Record, folder: RunFolder, hosts: Hosts) -> Start:
    """Only the chief reads the folder, so the hosts need no shared disk."""
    if config.dry_run:
        return Start(Position())
    if results := hosts.from_chief(lambda: _finished(wanted, folder)):
        return Start(Position(), results=results)
    data = hosts.bytes_from_chief(lambda: _newest_checkpoint(folder))
    if not data:
        return Start(Position())
    checkpoint = checkpoints.decode(data)
    old = checkpoint.state["record"]
    record.require_same(old, wanted, folder.checkpoints if config.backup_path else folder.dir)
    position = Position(**checkpoint.state["position"])
    if "task" in wanted:
        _place_task(position, wanted, folder)
    if config.epochs * old["resolved"]["steps_per_epoch"] < position.step:
        raise UsageError(
            f"The run in {folder.dir} is already past epoch {config.epochs}. Give its "
            f"--epochs {old['settings']['epochs']} or more, or start again with --fresh."
        )
    if position.stopped_early and _asks_for_more(wanted, old):
        position.stopped_early = False
        checkpoint.state["callbacks"].get("EarlyStopping/0", {})["wait"] = 0
    return Start(position, checkpoint)


def _place_task(position: Position, wanted: Record, folder: RunFolder) -> None:
    if wanted["task"]["steps"] < position.step:
        raise UsageError(
            f"The run in {folder.dir} has already taken {position.step} steps. Ask for that many "
            "or more, or start again with --fresh."
        )
    cut_short = position.step < position.epoch * wanted["resolved"]["steps_per_epoch"]
    if cut_short and wanted["task"]["steps"] > position.step:
        position.history.pop()  # The last epoch goes on to its full length.


def _newest_checkpoint(folder: RunFolder) -> bytes:
    """Also looks where the run last kept them. Never lets saved epochs be started over."""
    places = [folder.checkpoints]
    if old := folder.read_json("config.json"):
        places.append(old["settings"]["backup_path"] or folder.path("checkpoints"))
    for place in dict.fromkeys(places):
        if data := checkpoints.newest(place):
            return data
    # The first epoch's row is written just before its checkpoint, so a kill can leave one alone.
    epochs = (storage.read(folder.path("metrics.csv")) or b"").count(b"\n") - 1
    if epochs > 1 or storage.exists(folder.path("results.json")):
        raise UsageError(
            f"The run in {folder.dir} has trained for {epochs} epochs, but {places[-1]} has no "
            "checkpoint to go on from. Give the `backup_path` that has them, or use --fresh."
        )
    return b""


def _asks_for_more(wanted: Record, old: Record) -> bool:
    return record.length(wanted) > record.length(old)


def _finished(wanted: Record, folder: RunFolder) -> dict[str, Any] | None:
    old = folder.read_json("config.json")
    model = "last.keras" if old and "task" in old else "best.keras"
    if old is None or not storage.exists(folder.path(model)):
        return None  # Nothing there is worth keeping, unless a checkpoint says otherwise.
    record.require_same(old, wanted, folder.dir)
    results = folder.read_json("results.json")
    if results is None or _asks_for_more(wanted, old):
        return None
    require_version(results["format_version"], RESULTS_VERSION, folder.path("results.json"))
    return results


def announce(config: Config, checkpoint: Checkpoint, position: Position, now: Record) -> None:
    """Says where the run goes on from, and what is not as it was."""
    old, resolved = checkpoint.state["record"], now["resolved"]
    steps = position.step - position.epoch * resolved["steps_per_epoch"]
    log.info(f"Resuming at step {position.step}: {position.epoch} epochs and {steps} steps done.")
    if (before := old["hardware"]["replicas"]) != (replicas := now["hardware"]["replicas"]):
        log.info(
            f"It ran on {before} devices and now has {replicas}; it keeps its global batch of "
            f"{resolved['global_batch_size']} and its rate of {resolved['learning_rate']:g}."
        )
    for name in ("backend", "precision", "xla", "hosts", "augment_on"):
        if old["hardware"].get(name, "host") != now["hardware"][name]:
            log.info(
                f"{name} was {old['hardware'][name]} and is now {now['hardware'][name]}, "
                "so the result will differ from an uninterrupted run's."
            )
    if old["random_access"] != now["random_access"]:
        log.warn(
            "Local shards are shuffled differently from remote or compressed ones, and the data "
            "has moved between the two. The rest of this epoch may repeat or miss some images."
        )
    if (epochs := old["settings"]["epochs"]) != config.epochs and "task" not in now:
        effect = (
            "The rate goes on from where it was."
            if learning_rate.on_plateau(config)
            else "The warm-up and the decay are laid out anew over that length, so the rate "
            "jumps to the new curve's value at this step."
        )
        log.info(f"The run was set to {epochs} epochs and is now set to {config.epochs}. {effect}")
