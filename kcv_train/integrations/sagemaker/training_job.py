"""What a training job does around the run: its channels, its metric lines and its model."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from kcv_train.config import Config
from kcv_train.errors import UsageError
from kcv_train.integrations.sagemaker import container
from kcv_train.paths import is_remote
from kcv_train.recipe import Values
from kcv_train.utils import log

if TYPE_CHECKING:
    from kcv_train.training.result import Run

#: Left out of the job's output: only a resume needs them, or best.keras holds the same.
_BULKY = ("checkpoints", "last.keras", "best.weights.h5", ".*")


def _is_chief(config: Config) -> bool:
    from kcv_train.runtime import hosts

    return not config.process_id and hosts.join(None).is_chief


def _print_metrics(values: Values) -> None:
    print("Metrics:" + "".join(f" {name}={float(values[name]):g};" for name in values), flush=True)


def _print_table(run: "Run") -> None:
    names = [name for name in run.history if f"val_{name}" in run.history]
    names = [*names, *(f"val_{name}" for name in names)]
    columns = [["epoch", *map(str, run.history["epoch"])]]
    columns += [[name, *(f"{value:.4f}" for value in run.history[name])] for name in names]
    widths = [max(map(len, column)) for column in columns]
    for row in zip(*columns, strict=False):
        print("  ".join(map(str.rjust, row, widths)))
    best = run.results["best"]
    _print_metrics({f"best_{n}": best[n] for n in best if n == "epoch" or n.startswith("val_")})


def _model_folder(options: Values) -> str | None:
    """Returns the folder that is named for the model, once it is known to be usable."""
    from kcv_train.training import storage

    asked, folder = options["model_dir"], os.environ.get("SM_MODEL_DIR")
    if not folder and asked and not is_remote(asked):
        folder = asked
    if asked not in (None, folder):
        where = f"{folder}, which SageMaker uploads" if folder else "the run folder"
        log.info(f"--model_dir has no effect here. The model goes to {where}.")
    if folder:
        storage.make_writable(folder, "model_dir")
    return folder


def _save_model(run: "Run", folder: str) -> None:
    from kcv_train.exporting.formats import saved_model
    from kcv_train.runs import model_file
    from kcv_train.training import storage

    note = model_file.note_of(storage.read(storage.join(run.dir, "best.keras")))
    assert note is not None
    saved_model.write(run.model, note, folder)
    print(f"SavedModel: {folder}", flush=True)


def _copy_results(run: "Run") -> None:
    """The checkpoint folder is uploaded only if the job asks for that; the output always is."""
    output = container.output_folder()
    if output and not is_remote(run.dir):
        inside = os.path.commonpath(map(os.path.realpath, (output, run.dir)))
        if inside not in (os.path.realpath(output), os.path.realpath(run.dir)):
            bulky = shutil.ignore_patterns(*_BULKY)
            shutil.copytree(run.dir, output, ignore=bulky, dirs_exist_ok=True)


def around(config: Config, options: Values, train: Callable[..., "Run"]) -> "Run":
    """A recipe's `around`."""
    import keras

    from kcv_train.data.sources import fs, pipe
    from kcv_train.data.stores import fifos

    def print_epoch(epoch: int, logs: Any) -> None:
        if _is_chief(config):
            numbers = {name: value for name, value in logs.items() if hasattr(value, "__float__")}
            _print_metrics({"epoch": epoch + 1, **numbers})

    models = _model_folder(options)
    if models is None and is_remote(config.run_dir or ""):
        raise UsageError("The SavedModel needs a local folder. Give one with --model_dir.")
    for path in container.paths_in_mode(config, options, "Pipe"):
        fifos.channel(path)  # Its first FIFO may not be there yet.
    with contextlib.ExitStack() as stack:
        stack.enter_context(pipe.explained())
        stack.enter_context(
            fs.mounted_from_afar(container.paths_in_mode(config, options, "FastFile"))
        )
        if not options["checkpoint_enabled"] and config.backup_path is None:
            config = config.replace(backup_path=stack.enter_context(tempfile.TemporaryDirectory()))
        run = train(config, [keras.callbacks.LambdaCallback(on_epoch_end=print_epoch)])
    if _is_chief(config) and not config.dry_run:
        _print_table(run)
        _save_model(run, os.path.join(models or os.path.join(run.dir, "model"), "1"))
        _copy_results(run)
    return run
