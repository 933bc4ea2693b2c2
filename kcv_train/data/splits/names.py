"""The usual names of splits."""

import re

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval"), "test"),
}


def canonical_split(name: str) -> str:
    return SPLIT_NAMES.get(name.lower(), name)


def split_in(name: str) -> str | None:
    """Returns the split that a file name mentions last, as in `cats_val-003.tar`."""
    words = re.findall("[a-z]+", name.lower())
    return next((SPLIT_NAMES[word] for word in reversed(words) if word in SPLIT_NAMES), None)
