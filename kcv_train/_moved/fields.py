"""Where release 0.1.0 had these names, for copies of its `multi_loss` recipe."""

from kcv_train.config.parsers import *  # noqa: F403
