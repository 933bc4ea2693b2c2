"""Labels that a regular expression finds in the images' paths."""

import collections
import dataclasses
import os
import re
import unicodedata

from kcv_train.data.splits import names
from kcv_train.data.splits.stored import Labels, Part
from kcv_train.data.stores.file_store import FileStore
from kcv_train.data.stores.image_tree import images_under
from kcv_train.errors import UsageError
from kcv_train.utils import fs, log
from kcv_train.utils.string_list import StringList
from kcv_train.utils.text import plural, some

TOP_FOLDER, PARENT_FOLDER = "^([^/]+)/", "([^/]+)/[^/]+$"
#: Where file names often have their label: `cat.12.jpg`, `cat12.jpg`, `cat_a7.jpg`, `12_cat.jpg`.
_USUAL = (
    r"([^/]+)[-._ ]\d+\.\w+$",
    r"([^/\d]+)\d+\.\w+$",
    r"([^-/._ ]+)[-._ ][^/]+\.\w+$",
    r"[-._ ]([^-/._ ]+)\.\w+$",
)


def label_in(path: str, pattern: str) -> tuple[str | None, list[str]]:
    """Returns the label in a relative path, and the folders of the path that are not part of it.

    The label is the group named `label`, else the first group, else the whole match. A pattern
    may be written for the path, for the file's name alone, or for a path that starts with a slash.
    """
    name, found = os.path.basename(path), []
    for text in (path, name, f"/{path}"):
        if match := re.search(pattern, text):
            groups = (n for n, group in enumerate(match.groups(), 1) if group is not None)
            group = match.re.groupindex.get("label") or next(groups, 0)
            start, end = (max(at + len(path) - len(text), 0) for at in match.span(group))
            found.append((match[group], start, end))
            if "/" not in (match[group] or ""):
                found = found[-1:]
                break
    label, start, end = found[0] if found else (None, 0, 0)
    folders = [m[1] for m in re.finditer("([^/]+)/", path) if m.end(1) <= start or m.start() >= end]
    return (unicodedata.normalize("NFC", label) if label else None), folders


def read(root: str, pattern: str) -> dict[str, Part]:
    """Reads every image under `root`. A folder that is named like a split is one."""
    files: dict[str, StringList] = collections.defaultdict(StringList)
    labels: dict[str, list[int]] = collections.defaultdict(list)
    codes: dict[str, int] = {}
    unmatched = StringList()
    for path in images_under(root):
        label, folders = label_in(path, pattern)
        if any(map(names.means_annotations, folders)):
            continue
        if label is None:
            unmatched.append(path)
            continue
        split = next(filter(None, map(names.named_split, folders)), "train")
        files[split].append(path)
        labels[split].append(codes.setdefault(label, len(codes)))
    if unmatched and not files:
        raise UsageError(
            f"--label_pattern '{pattern}' matches no image in {root}. It is tried on paths such "
            f"as {unmatched[0]}, and its group in parentheses is the label."
        )
    if unmatched:
        log.warn(
            f"The label pattern does not match {plural(len(unmatched), 'image')}, such as "
            f"{fs.join(root, unmatched[0])}. They are left out."
        )
    if "train" in files and "test" in files and set(labels["test"]).isdisjoint(labels["train"]):
        log.info(
            f"The {len(files.pop('test')):,} test images have no labels, so they are left out."
        )
    return {
        split: dataclasses.replace(
            FileStore(root, files[split]).part(Labels.named(labels[split], list(codes))),
            source=f"the images in {root}, with labels from {pattern}",
        )
        for split in files
    }


def advice(folder: str) -> str:
    """Says how to label a folder's images, with a pattern if their names seem to hold labels."""
    files = [name for name in fs.entries(folder)[1] if "." in name]
    for pattern in _USUAL:
        found = [label_in(name, pattern)[0] for name in files]
        labels = sorted({label for label in found if label})
        repeat = 2 <= len(labels) <= len(files) / 2 and found.count(None) <= len(files) / 10
        if repeat and not all(map(str.isdecimal, labels)):
            return (
                f"If the labels are in the file names ({some(labels)}), give --label_pattern "
                f"'{pattern}'. If they are in a table, give --label_file."
            )
    return (
        "Give a table of them with --label_file, or --label_pattern if they are in the file names. "
        "Otherwise put the images in a folder per class."
    )
