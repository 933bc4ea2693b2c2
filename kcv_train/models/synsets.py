"""ImageNet-1k's class order, which matches a synset such as n01440764 to a name like "tench"."""

import functools
import importlib.metadata
import re
from collections.abc import Sequence

CLASSES = 1000
_SYNSET = re.compile(r"n[0-9]{8}")


def is_imagenet(names: Sequence[str]) -> bool:
    """Returns whether a class list is ImageNet's, in the usual order, however it is worded."""
    return len(names) == CLASSES and names[0].lower().startswith(("tench", "n01440764"))


def number_of(name: str) -> int | None:
    """Returns a synset's class index, or None if `name` is not one of them."""
    return _numbers().get(name) if _SYNSET.fullmatch(name) else None


@functools.cache
def _numbers() -> dict[str, int]:
    # TensorFlow Datasets ships the list, and takes seconds to import.
    package = importlib.metadata.distribution("tensorflow-datasets")
    listed = package.locate_file("tensorflow_datasets/datasets/imagenet2012/labels.txt")
    return {synset: number for number, synset in enumerate(sorted(listed.read_text().split()))}
