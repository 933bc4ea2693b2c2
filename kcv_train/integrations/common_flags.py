"""Flags that several replaced scripts have in common."""

from kcv_train.config.parsers import integer
from kcv_train.recipe import Option

WORKERS = Option(
    "Threads of the input pipeline; one per core if not given.",
    integer(0),
    settings=lambda count: {"data_threads": max(count, 1)},
)
