"""Where release 0.1.0 had these names, for copies of its `multi_loss` recipe."""

from kcv_train.api import run_task as start  # noqa: F401
