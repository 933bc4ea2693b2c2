"""Picks the command, and turns errors into a message and an exit status."""

import contextlib
import dataclasses
import gc
import importlib
import itertools
import os
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import NoReturn

import kcv_train
from kcv_train import recipe as recipes
from kcv_train.cli import flags
from kcv_train.cli.command import Command
from kcv_train.config import python_advice
from kcv_train.errors import RunError, UsageError, did_you_mean
from kcv_train.recipe import Recipe
from kcv_train.runtime import backend
from kcv_train.utils import log

COMMANDS = (
    "train", "tune", "evaluate", "predict", "embed", "export", "report", "check", "pack", "models",
)  # fmt: skip
_TAKE_A_RECIPE = ("train", "tune")


def main(
    recipe: Recipe | None = None,
    arguments: Sequence[str] | None = None,
    on_failure: Callable[[Exception], None] = lambda error: None,
) -> NoReturn:
    """Runs `kcv-train`; given a recipe, runs `kcv-train train` with it."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    backend.owns_process = True
    gc.set_threshold(100_000)  # Loading and tracing make millions of objects, and little garbage.
    try:
        status = run(sys.argv[1:] if arguments is None else arguments, recipe, on_failure)
    except Exception as error:
        traceback.print_exc()
        on_failure(error)
        status = 1
    jax = sys.modules.get("jax")
    if status and jax and jax.distributed.is_initialized():
        # A clean exit waits for the other hosts, which may be dead or waiting for this one.
        sys.stdout.flush()
        os._exit(status)
    # The garbage collection at exit takes over a second, but a script may need it to close a file.
    if recipe is None:
        gc.freeze()
    sys.exit(status)


def run(
    arguments: Sequence[str],
    recipe: Recipe | None = None,
    on_failure: Callable[[Exception], None] = lambda error: None,
) -> int:
    """Returns the exit status: 2 for a user's mistake, 1 for a run that cannot go on."""
    try:
        with python_advice.on_command_line():
            return _dispatch(["train", *arguments] if recipe else list(arguments), recipe)
    except (UsageError, RunError) as error:
        log.error(str(error))
        on_failure(error)
        return 2 if isinstance(error, UsageError) else 1
    except BrokenPipeError:  # Whoever read the results, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + 13
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _dispatch(arguments: list[str], recipe: Recipe | None) -> int:
    name, *arguments = arguments or ["--help"]
    named = _flag(arguments, "recipe") if name in _TAKE_A_RECIPE else None
    if recipe and named not in (None, recipe.name):
        raise UsageError(f"This is the {recipe.name} recipe. Leave out --recipe {named}.")
    if name == "--version":
        print(kcv_train.__version__)
        return 0
    if name in ("--help", "-h", "help"):
        rows = "".join(f"  {each.usage}\n      {each.about}\n" for each in map(command, COMMANDS))
        print(f"Usage: kcv-train COMMAND [FLAGS]\n\n{rows}\nEach command has its own --help.")
        return 0
    if name not in COMMANDS:
        raise UsageError(
            f"There is no command {name!r}.{did_you_mean(name, COMMANDS)} "
            f"The commands are: {', '.join(COMMANDS)}."
        )
    recipe = recipe or (recipes.find(named) if named else None)
    asks_for_help = {"--help", "-h", "--helpfull"} & set(arguments)
    if name in _TAKE_A_RECIPE and not asks_for_help:
        recipe = _stored_recipe(arguments, recipe)
    chosen = command(name, recipe)
    if asks_for_help:
        print(f"Usage: kcv-train {chosen.usage} [FLAGS]\n\n{chosen.about}\n")
        full = "--helpfull" in arguments
        print(chosen.help(full) if chosen.help else flags.help_text(chosen.flags))
        return 0
    wanted = list(itertools.takewhile(str.isupper, chosen.usage.split()[1:]))
    given, paths = flags.parse(arguments, chosen.flags, takes_paths=bool(wanted))
    if len(paths) < len(wanted):
        raise UsageError(
            f"A {wanted[len(paths)].rstrip('.')} is missing. Usage: kcv-train {chosen.usage}"
        )
    if len(paths) > len(wanted) and not (wanted and wanted[-1].endswith("...")):
        problem = f"Unexpected argument {paths[len(wanted)]!r}"
        raise UsageError(f"{problem}. Usage: kcv-train {chosen.usage}")
    with log.quiet() if given.pop("quiet", False) else contextlib.nullcontext():
        return chosen.run(given, *paths)


def command(name: str, recipe: Recipe | None = None) -> Command:
    module = importlib.import_module(f"kcv_train.cli.{name}")
    found = module.command(recipe) if name in _TAKE_A_RECIPE else module.COMMAND
    return dataclasses.replace(found, flags={**found.flags, "quiet": flags.QUIET})


def _flag(arguments: list[str], name: str) -> str | None:
    """The recipe decides which flags there are, so those that name it are looked for first."""
    spellings = (f"--{name}", f"-{name}")
    words = [
        word
        for argument in arguments
        for word in (argument.split("=", 1) if argument.startswith("-") else [argument])
    ]
    named = [after for word, after in itertools.pairwise(words) if word in spellings]
    return named[-1] if named and not named[-1].startswith("--") else None


def _stored_recipe(arguments: list[str], named: Recipe | None) -> Recipe | None:
    from kcv_train.training import replay

    stored = replay.load(_flag(arguments, "config"), _flag(arguments, "resume"))
    return stored.recipe(named) if stored else named
