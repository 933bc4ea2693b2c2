"""Where release 0.1.0 had these names, for copies of its `multi_loss` recipe."""

from kcv_train.runs.origin import Origin, command  # noqa: F401
