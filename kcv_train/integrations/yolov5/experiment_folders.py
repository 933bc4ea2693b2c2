"""YOLOv5's way with run folders: exp, exp2, ..., or one that is used again. Needs a backend."""

from kcv_train.config import Config
from kcv_train.runs import lock, run_folder
from kcv_train.runs.record import Record
from kcv_train.training import storage
from kcv_train.utils import log

_FOLDERS = ("checkpoints", "tensorboard", "report")


def next_or_unfinished(base: str, config: Config, wanted: Record) -> str:
    """Returns the folder of this command's interrupted run, or else the next free one."""
    base = base.rstrip("/")
    if config.dry_run:
        return f"{base}-dry-run"
    for _, folder in sorted(run_folder.numbered(base).items(), reverse=True):
        finished = storage.exists(storage.join(folder, "results.json"))
        if (
            not (config.fresh or finished)
            and run_folder.length_if_same(folder, wanted) == config.epochs
        ):
            return folder
    return run_folder.next_free(base)


def in_place(base: str, config: Config, wanted: Record) -> str:
    """Returns `base`, having set aside any run in it that this command cannot go on with."""
    if config.dry_run:
        return storage.join(base, "dry_run")
    epochs, files = run_folder.length_if_same(base, wanted), run_folder.taken(base)
    if files and (config.fresh or epochs is None or epochs > config.epochs):
        with lock.held(base):
            aside = run_folder.next_free(storage.join(base, "replaced"))
            storage.make_writable(aside, "project")
            # config.json goes last: until then, a repeated command still sees another run here.
            for name in sorted((*_FOLDERS, *files), key="config.json".__eq__):
                if storage.exists(path := storage.join(base, name)):
                    storage.rename(path, storage.join(aside, name))
        log.info(f"{base} held another run, which is now in {aside}.")
    return base
