"""A program or a command written for release 0.1.0 is still accepted. These tests stay."""

import pathlib

import kcv_train
from kcv_train import config, recipe
from kcv_train.cli import main

from . import programs

POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", "VAR_POSITIONAL")


def test_every_public_signature_still_takes_its_arguments(interface):
    signatures = programs.signatures()
    for name, then in interface["signatures"].items():
        now = signatures[name]
        by_position = [each for each in then if each[1] in POSITIONAL]
        assert now[: len(by_position)] == by_position, name
        assert [each for each in then if each not in now] == [], name
        required = [each for each in now if each[2] is None and not each[1].startswith("VAR")]
        assert [each for each in required if each not in then] == [], name


def test_every_command_still_takes_its_flags(interface):
    for line, then in interface["flags"].items():
        name, _, named_recipe = line.partition(" --recipe ")
        flags = main.command(name, recipe.find(named_recipe) if named_recipe else None).flags
        switches = {flag for flag in flags if flags[flag].boolean}
        assert set(then["switches"].split()) <= switches, line
        assert set(then["values"].split()) <= flags.keys() - switches, line


def test_every_setting_still_takes_its_choices(interface):
    for name, choices in interface["choices"].items():
        assert [config.parse(name, choice) for choice in choices] == choices


def test_the_errors_keep_their_bases():
    assert issubclass(kcv_train.UsageError, ValueError)
    assert issubclass(kcv_train.RunError, RuntimeError)


def test_the_learning_rate_finder_keeps_its_result(expected):
    found = kcv_train.find_learning_rate(data="photos", model_name="SmallNet", **programs.SMALL)
    assert set(programs.attributes(found)) >= set(expected["attributes"]["learning_rate_search"])
    assert found.plot == "runs/train-rate-test/rate_test.svg"


def test_what_copies_of_the_example_recipes_import_is_still_there():
    from kcv_train.tasks.api import start
    from kcv_train.tasks.task import Task

    from kcv_train import fields, origin
    from kcv_train.config import Config, changes
    from kcv_train.recipe import Option, Recipe, Values

    def around(config, options: Values, _):
        task = Task(summaries=None, **programs.task_arguments() | {"steps": options["steps"]})
        asked = origin.Origin("mine", origin.command("mine", {**options, **changes(config)}, []))
        return start(asked, task, {"report": False})

    flags = {"steps": Option("Batches.", fields.integer(1), 600)}
    config = Config(data="mine", model_name="mine")
    copied = Recipe("mine", config, flags, classifies=False, around=around)
    assert main.run(["--steps", "2"], copied) == 0
    assert pathlib.Path("runs/mine/last.keras").exists()
