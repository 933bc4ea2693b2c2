"""Applies the automatic settings: an earlier run's if this command resumes it, or else new ones."""

import dataclasses
from collections.abc import Collection
from typing import Any

from kcv_train.config import FIXED, Config, automatic, parse
from kcv_train.config.automatic import Choices, Situation
from kcv_train.data.splits.types import Split
from kcv_train.models.weights import pretrained
from kcv_train.runs import record
from kcv_train.runs.naming import FolderNaming
from kcv_train.runs.record import RunRecord
from kcv_train.runtime.hosts import Hosts
from kcv_train.training import plan
from kcv_train.utils import log
from kcv_train.utils.text import some


@dataclasses.dataclass(frozen=True)
class Chooser:
    """`given` are the user's settings. `naming` finds the runs that might be resumed."""

    given: Collection[str]
    naming: FolderNaming | None = None

    def choices(self, config: Config, train: Split, hosts: Hosts, replicas: int) -> Choices:
        situation = self._situation(config, train, replicas)
        fresh = automatic.choose(situation)
        found = hosts.from_chief(lambda: record.as_json(self._resumed(situation, fresh)))
        found = fresh if found is None else found
        changed = {k: v for k, v in found.items() if parse(k, v) != getattr(config, k)}
        if changed:
            flags = " ".join(_as_flag(name, value) for name, value in changed.items())
            log.info(f"Chosen for this data, model and length: {flags}")
        return found

    def _situation(self, config: Config, train: Split, replicas: int) -> Situation:
        weights = pretrained.find(config.pretrained, config.model_name)
        run = weights if isinstance(weights, pretrained.KerasFile) else None
        return Situation(
            config,
            self.given,
            len(train),
            train.class_names,
            min(plan.written_batch(config, replicas), len(train)),
            run.preprocessing.get("image_size") if run else None,
            (run.class_names or ()) if run and train.labels is not None else (),
        )

    def _resumed(self, situation: Situation, fresh: Choices) -> Choices | None:
        config = situation.config
        if self.naming is None or config.fresh or config.dry_run:
            return None
        stored = [run for run in self.naming.records() if run.data]
        for run in sorted(stored, key=lambda run: run.length != config.epochs):
            kept = {k: run.settings[k] for k in run.automatic or () if k not in self.given}
            if not set(situation.class_names) <= set(
                kept.get("class_names", situation.class_names)
            ):
                continue
            theirs = kept if run.automatic is None else fresh | kept
            if self.naming.exact or _repeats(run, situation, theirs):
                return theirs
        return None


def _repeats(run: RunRecord, situation: Situation, choices: Choices) -> bool:
    config = situation.config
    before, now = record.settings_of(Config()) | run.settings, record.settings_of(config)
    now |= record.as_json(choices)
    same_batch = run.resolved.global_batch_size == situation.batch_size
    names = set(FIXED) - ({"batch_size", "global_batch_size"} if same_batch else set())
    return (
        run.length <= config.epochs
        and run.data["train"]["examples"] == situation.examples
        and run.class_names == list(choices.get("class_names", situation.class_names))
        and all(before[name] == now[name] for name in names)
    )


def _as_flag(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no{name}"
    if name == "class_names":
        return f"--{name} ({some(list(value), 6)})"
    if isinstance(value, list | tuple):
        value = ("x" if name == "image_size" else ",").join(f"{each:g}" for each in value)
    return f"--{name} {value:g}" if isinstance(value, float) else f"--{name} {value}"
