"""Which way imports go, which names are public, and what the command loads before it has to."""

import ast
import os
import re
import runpy
import subprocess
import sys

import pytest
from support import CHECKOUT

pytestmark = pytest.mark.core

PACKAGE = CHECKOUT / "kcv_train"

#: Modules of `training` about devices and storage, which inference and the report need too.
PLATFORM = {f"training.{name}" for name in ("backend", "devices", "hardware", "storage")}
#: A part imports only itself and parts in the rows below its own.
ORDER = (
    "recipes __main__ __init__",
    "cli",
    "api scripts sagemaker tasks",
    "request",
    "training",
    "exporting reporting",
    "inference",
    "data models layers platform",
    "augment schedules model_files notices recipe",
    "config",
    "fields file_formats log",
    "errors machine origin paths wording",
)
ROW = {part: row for row, parts in enumerate(ORDER) for part in parts.split()}

PUBLIC = {
    "__init__.py": "Config RunError UsageError data evaluate export find_learning_rate layers "
    "predict report schedules train train_task",
    "layers.py": "CutMix MixUp RandAugment RandomCropAndResize",
    "data/__init__.py": "load",
    "schedules.py": "WarmUp WarmUpCosineDecay cosine_decay exponential_decay factor_decay "
    "inverse_time_decay linear_decay lr_warmup_cosine_decay multi_factor_decay polynomial_decay",
}


def part_of(names):
    return "platform" if ".".join(names[:2]) in PLATFORM else names[0]


def imported_by(path):
    """Yields what a file imports from the package, also inside functions or only for its types."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (prefix + alias.name for alias in node.names)
            yield from (name for name in names if name.startswith("kcv_train."))


def test_imports_go_one_way():
    wrong = []
    for folder, base in ((PACKAGE, PACKAGE), (CHECKOUT / "recipes", CHECKOUT)):
        for path in folder.rglob("*.py"):
            own = part_of(path.relative_to(base).with_suffix("").parts)
            assert own in ROW, f"Give {own} a place in ORDER."
            for name in imported_by(path):
                other = part_of(name.split(".")[1:])
                if other != own and ROW.get(other, 0) <= ROW[own]:
                    wrong.append(f"{path.relative_to(CHECKOUT)} imports {name}")
    assert not wrong


@pytest.mark.parametrize("file", PUBLIC)
def test_the_public_names(file):
    (names,) = (
        ast.literal_eval(node.value)
        for node in ast.parse((PACKAGE / file).read_bytes()).body
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__"
    )
    assert sorted(names) == sorted(PUBLIC[file].split())


def test_no_command_loads_a_backend_for_its_help_or_a_mistyped_flag():
    code = """
import sys
from kcv_train.cli.main import COMMANDS, run
for name in COMMANDS:
    assert (run([name, "--help"]), run([name, "a", "--mistyped"])) == (0, 2), name
    assert not {"tensorflow", "keras", "jax"} & sys.modules.keys(), name
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_flag_reference_is_current():
    page = runpy.run_path(CHECKOUT / "docs" / "make_flags.py")["page"]()
    assert (CHECKOUT / "docs" / "flags.md").read_text() == page, "Run python docs/make_flags.py"


def test_links_in_the_manual_lead_somewhere():
    for page in (CHECKOUT / "README.md", *CHECKOUT.glob("docs/*.md")):
        prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
            assert anchor in anchors, (page.name, path, anchor)


def test_loading_the_backend_for_a_call_prints_nothing():
    code = """
from kcv_train import Config
from kcv_train.training import backend
backend.settle(Config())
import keras
keras.ops.ones(1)
"""
    unset = {name: value for name, value in os.environ.items() if name != "TF_CPP_MIN_LOG_LEVEL"}
    done = subprocess.run([sys.executable, "-c", code], env=unset, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_source_in_a_clone_finds_its_recipes():
    code = "from kcv_train import recipe; print(*recipe.names())"
    done = subprocess.run([sys.executable, "-S", "-c", code], cwd=CHECKOUT, capture_output=True)
    assert b"finetune" in done.stdout.split(), done.stderr
