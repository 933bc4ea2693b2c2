"""What a reader declares about its format."""

import dataclasses
from collections.abc import Callable

from kcv_train.data.splits.stored import Part


@dataclasses.dataclass(frozen=True)
class DataFormat:
    """The `FORMAT` of a reader's module.

    Attributes:
        read: Returns the splits that are stored at a path, by name.
        matches_name: Recognises one of the format's files by its name.
        matches_start: Recognises one by its first 512 bytes.
    """

    read: Callable[[str], dict[str, Part]]
    matches_name: Callable[[str], bool] = lambda name: False
    matches_start: Callable[[bytes], bool] = lambda start: False
