"""Tells images from other files, and finds them in a tree of folders."""

import os
from collections.abc import Callable, Collection, Iterator

from kcv_train.utils import fs

IMAGE_SUFFIXES = frozenset(
    "jpg jpeg jpe jfif png gif bmp dib webp tif tiff ppm pgm pbm pnm avif jp2 tga heic heif".split()  # noqa: SIM905
)
_OTHER_SUFFIXES = frozenset("txt csv tsv json jsonl xml md npy html yaml yml".split())  # noqa: SIM905
_MAGIC = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"II*\0", b"MM\0*")


def suffix(name: str) -> str:
    return name.rpartition(".")[2].lower() if "." in name else ""


def has_image_suffix(name: str) -> bool:
    return suffix(name) in IMAGE_SUFFIXES


def is_image(folder: str, name: str) -> bool:
    """Goes by the extension or, where that says nothing, by the first bytes."""
    kind = suffix(name)
    if kind in IMAGE_SUFFIXES or kind in _OTHER_SUFFIXES:
        return kind in IMAGE_SUFFIXES
    path = fs.join(folder, name)
    if not fs.is_remote(path) and not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    start = fs.head(path, 12)
    return (
        start.startswith(_MAGIC)
        or start[8:] in (b"WEBP", b"heic", b"avif")
        or start[:2] + start[6:10] == b"BM\0\0\0\0"
    )


def images_under(
    root: str,
    folder: str = "",
    seen: set[str] | None = None,
    strict: bool = True,
    leave_out: Callable[[list[str]], Collection[str]] = lambda folders: (),
) -> Iterator[str]:
    """Yields the images at any depth in `root/folder`, relative to `root`, in order of name.

    A link is not followed to a folder that was already listed, is in `seen` or holds `root`.
    Unless `strict`, a folder that cannot be read counts as empty. `leave_out` picks, from the
    folders directly inside, those that are not entered.
    """
    path, prefix = (fs.join(root, folder), f"{folder}/") if folder else (root, "")
    seen = set() if seen is None else seen
    if folder and not fs.is_remote(path):
        real = os.path.realpath(path)
        if real in seen or fs.join(os.path.realpath(root), "").startswith(fs.join(real, "")):
            return
        seen.add(real)
    if not strict and not fs.is_remote(path) and not os.access(path, os.R_OK | os.X_OK):
        return
    folders, files = fs.entries(path)
    yield from (prefix + name for name in files if is_image(path, name))
    skipped = leave_out(folders)
    for name in folders:
        if name not in skipped:
            yield from images_under(root, prefix + name, seen, strict)


def has_images(folder: str) -> bool:
    """Tells whether there are images directly in a folder."""
    return any(is_image(folder, name) for name in fs.entries(folder)[1])


def holds_images(folder: str) -> bool:
    """Tells whether there are images at any depth in a folder."""
    return any(images_under(folder, strict=False))
