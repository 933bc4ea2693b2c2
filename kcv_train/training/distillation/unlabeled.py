"""Finds the images that a teacher is to label."""

import os

import numpy as np

from kcv_train.data.check import duplicates
from kcv_train.data.check.image_scan import ImageScan
from kcv_train.data.images.pixel_range import PixelRange
from kcv_train.data.splits.types import IndexedStore, Split, Splits
from kcv_train.data.stores import image_paths
from kcv_train.data.stores.file_store import FileStore
from kcv_train.errors import UsageError
from kcv_train.utils import fs, log
from kcv_train.utils.text import plural


def listing(path: str) -> image_paths.Listing:
    found = image_paths.listing([path])
    for record, problem in found.problems.items():
        raise UsageError(
            f"`unlabeled_data` takes a folder or a pattern of image files. {found.path(record)}: "
            f"{problem}."
        )
    return found


def find(path: str, splits: Splits, pixel_range: PixelRange | None = None) -> FileStore:
    """Leaves out copies of the labelled images: training on held-out ones would raise the score."""
    if not isinstance(splits.train.store, IndexedStore):
        raise UsageError(
            "`unlabeled_data` is shuffled in with the training images, which a stream or remote "
            "or compressed shards do not allow. Make a local copy with `kcv-train pack`."
        )
    found = listing(path)
    labelled = np.concatenate([keys() for keys in splits.keys])
    records = np.flatnonzero(~np.isin(found.store.keys(), labelled))
    if len(records):
        files = found.split("unlabelled", records)
        records = np.delete(records, _like_held_out(files, splits, pixel_range))
    new = records.tolist()
    if not new:
        raise UsageError(
            f"Every image in {path} is also in the labelled data. Give `unlabeled_data` other "
            "images, or leave it out."
        )
    copies = found.store.size - len(new)
    left_out = f", and left out {copies:,} that the labelled data has too" if copies else ""
    log.info(f"Read {plural(len(new), 'unlabelled image')} from {path}{left_out}.")
    # Of an absolute path only the file's name is in the fingerprint, so the folder may move.
    paths = map(found.path, new)
    return FileStore(".", paths if fs.is_remote(path) else map(os.path.abspath, paths))


def _like_held_out(files: Split, splits: Splits, pixel_range: PixelRange | None) -> np.ndarray:
    """Returns the positions of resized or re-encoded copies, such as the originals of a pack."""
    held_out = {name: split for name, split in splits.by_name().items() if name != "train"}
    scan = ImageScan({**held_out, files.name: files}, pixel_range)
    groups = duplicates.find_groups(scan.rows["digest"], scan.rows["thumbnail"])
    ours = scan.within(files.name)
    return scan.rows["position"][ours & np.isin(groups, groups[~ours])]
