"""A folder of images per class, with or without split folders above them."""

import os
import unicodedata
from collections.abc import Iterator

import numpy as np

from kcv_train.data.sources.data_format import DataFormat
from kcv_train.data.splits.names import SPLIT_NAMES, split_in
from kcv_train.data.splits.stored import Labels, Part
from kcv_train.data.stores.file_store import FileStore
from kcv_train.errors import UsageError
from kcv_train.utils import fs, log
from kcv_train.utils.fs import is_remote

IMAGE_SUFFIXES = frozenset(
    "jpg jpeg jpe jfif png gif bmp dib webp tif tiff ppm pgm pbm pnm avif jp2 tga heic heif".split()  # noqa: SIM905
)
_OTHER_SUFFIXES = frozenset("txt csv tsv json jsonl xml md npy html yaml yml".split())  # noqa: SIM905
_MAGIC = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"II*\0", b"MM\0*")


def suffix(name: str) -> str:
    return name.rpartition(".")[2].lower() if "." in name else ""


def is_image(folder: str, name: str) -> bool:
    """Goes by the extension or, where that says nothing, by the first bytes."""
    kind = suffix(name)
    if kind in IMAGE_SUFFIXES or kind in _OTHER_SUFFIXES:
        return kind in IMAGE_SUFFIXES
    path = fs.join(folder, name)
    if not is_remote(path) and not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    start = fs.head(path, 12)
    return (
        start.startswith(_MAGIC) or start[8:] == b"WEBP" or start[:2] + start[6:10] == b"BM\0\0\0\0"
    )


def _images_under(root: str, folder: str, seen: set[str]) -> Iterator[str]:
    """Yields the images at any depth in `root/folder`, relative to `root`, in order of name.

    A link is not followed to a folder that was already listed or that holds `root`.
    """
    path = fs.join(root, folder)
    if not is_remote(path):
        real = os.path.realpath(path)
        if real in seen or fs.join(os.path.realpath(root), "").startswith(fs.join(real, "")):
            return
        seen.add(real)
    folders, files = fs.entries(path)
    yield from (f"{folder}/{name}" for name in files if is_image(path, name))
    for name in folders:
        yield from _images_under(root, f"{folder}/{name}", seen)


def has_images(folder: str) -> bool:
    """Tells whether there are images directly in a folder."""
    return any(is_image(folder, name) for name in fs.entries(folder)[1])


def read_classes(root: str) -> Part | None:
    """Reads the class folders of one split. Returns None if they hold no image."""
    folders, files = fs.entries(root)
    counts = [0] * len(folders)

    def names() -> Iterator[str]:
        # A link from one class to another must not give its images a second label.
        places = [os.path.realpath(fs.join(root, folder)) for folder in folders]
        taken = set(places)
        for number, place in enumerate(places):
            taken.discard(place)
            for name in _images_under(root, folders[number], taken):
                counts[number] += 1
                yield name
            taken.add(place)

    store = FileStore(root, names())
    if not store.size:
        return None
    if empty := [folder for folder, count in zip(folders, counts, strict=True) if not count]:
        log.warn(f"Folders without images are not classes: {', '.join(empty[:5])} in {root}.")
    if loose := sum(suffix(name) in IMAGE_SUFFIXES for name in files):
        log.warn(f"{loose:,} images directly in {root} have no class and are left out.")
    # macOS stores accents decomposed; a class is the same however they are stored.
    classes = [unicodedata.normalize("NFC", folder) for folder in folders]
    labels = Labels.named(np.repeat(np.arange(len(folders)), counts), classes)
    return store.part(labels)


def _unwrapped(folder: str) -> str:
    """Passes through `train/train/`, which unpacking an archive into its own folder leaves."""
    name = os.path.basename(folder)
    return fs.join(folder, name) if fs.entries(folder) == ([name], []) else folder


def _loosely_named(root: str, folders: list[str]) -> dict[str, str]:
    """Returns splits such as `training_set` and `seg_test`, if they have classes in common."""
    found = [(s, _unwrapped(fs.join(root, name))) for name in folders if (s := split_in(name))]
    splits = dict(found)
    if not 1 < len(splits) == len(found) or "train" not in splits:
        return {}
    classes = {split: set(fs.entries(path)[0]) for split, path in found}
    trained = classes.pop("train")
    return splits if any(len(trained & others) > 1 for others in classes.values()) else {}


def _split_folders(root: str) -> dict[str, str]:
    """Returns the folder of each split, or nothing if `root` holds classes, such as `train`."""
    folders = fs.entries(root)[0]
    named = [folder for folder in folders if folder.lower() in SPLIT_NAMES]
    if not any(fs.entries(fs.join(root, folder))[0] for folder in named):
        return _loosely_named(root, folders)
    if len(named) == 1:
        # Beside a split there may be one folder of unlabelled images. More of them are classes.
        flat = [folder for folder in folders if has_images(fs.join(root, folder))]
        if len(flat) > 1:
            return {}
    found: dict[str, str] = {}
    for folder in named:
        split, path = SPLIT_NAMES[folder.lower()], fs.join(root, folder)
        if found.setdefault(split, path) != path:
            raise UsageError(f"{found[split]} and {path} are both the {split} split. Keep one.")
    return {split: _unwrapped(path) for split, path in found.items()}


def _refuse_splits_as_classes(root: str, labels: Labels) -> None:
    names = [labels.namings[0][value] for value in np.unique(labels.values).tolist()]
    splits = set(map(split_in, names))
    if len(splits) > 1 and "train" in splits and None not in splits:
        raise UsageError(
            f"The folders in {root} ({', '.join(names[:5])}) are named like splits, and their "
            "images have no labels. Put those in train/CLASS/, or list them in a labels.csv with "
            "the columns file_name and label. If the folders are classes, rename them."
        )


def read(path: str) -> dict[str, Part]:
    if not fs.is_dir(path):
        raise UsageError(f"{path} is a file. Give the folder that holds a folder per class.")
    splits = _split_folders(path)
    if not splits:
        if part := read_classes(path):
            _refuse_splits_as_classes(path, part.labels)
        return {"train": part} if part else {}
    parts = {}
    for name, folder in splits.items():
        if part := read_classes(folder):
            parts[name] = part
        else:
            log.warn(f"{folder} has no class folders with images, so it is left out.")
    used = set(map(os.path.basename, splits.values()))
    if others := [name for name in fs.entries(path)[0] if name not in used]:
        log.info(f"Folders that are not splits are left out: {', '.join(others[:5])} in {path}.")
    return parts


FORMAT = DataFormat(read)
