"""Stores one set of JPEGs in each of the forms that the speed benchmarks read."""

import contextlib
import itertools
import os
import pathlib
import struct
import sys
import tempfile
from collections.abc import Iterator

from contenders import CLASSES
from PIL import Image, ImageOps

_SHARDS = 8
_PHONE, _TILE = (4032, 3024), (504, 378)


@contextlib.contextmanager
def workspace() -> Iterator[pathlib.Path]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["KCV_TRAIN_CACHE"] = os.path.join(folder, "cache")
        yield pathlib.Path(folder)


def find(source: pathlib.Path, at_least: int) -> list[pathlib.Path]:
    """Returns the JPEGs in a folder, at any depth, repeated to make a long enough epoch."""
    jpegs = sorted(path for path in source.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    if not jpegs:
        sys.exit(f"There are no JPEGs in {source}.")
    return jpegs * -(-at_least // len(jpegs))


def as_folders(jpegs: list[pathlib.Path], folder: pathlib.Path) -> str:
    for number, path in enumerate(jpegs):
        link = folder / f"{number % CLASSES:04}" / f"{number}.jpg"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path.resolve())
    return str(folder)


def as_tfrecords(jpegs: list[pathlib.Path], folder: pathlib.Path) -> str:
    from kcv_train.data.pack import tfrecord_writer

    names = [f"{label:04}" for label in range(CLASSES)]

    def example(number: int) -> bytes:
        path = jpegs[number]
        with Image.open(path) as image:
            label = number % CLASSES
            return tfrecord_writer.example(path.read_bytes(), image.size, [label], names, path.name)

    folder.mkdir()
    for shard in range(_SHARDS):
        examples = map(example, range(shard, len(jpegs), _SHARDS))
        tfrecord_writer.write_shard(
            str(folder), tfrecord_writer.shard_name("train", shard, _SHARDS), examples
        )
    return str(folder)


def as_recordio(jpegs: list[pathlib.Path], file: pathlib.Path) -> str:
    with file.open("wb") as stored:
        for number, path in enumerate(jpegs):
            payload = struct.pack("<IfQQ", 0, number % CLASSES, number, 0) + path.read_bytes()
            padding = bytes(-len(payload) % 4)
            stored.write(struct.pack("<II", 0xCED7230A, len(payload)) + payload + padding)
    return str(file)


def phone_photos(jpegs: list[pathlib.Path], folder: pathlib.Path, count: int) -> list[pathlib.Path]:
    """Tiles the JPEGs, at about their own scale, into 12 megapixels stored as a phone would."""
    folder.mkdir()
    tiles = itertools.cycle(jpegs)
    for number in range(count):
        photo = Image.new("RGB", _PHONE)
        for left, top in itertools.product(*map(range, (0, 0), _PHONE, _TILE)):
            with Image.open(next(tiles)) as tile:
                photo.paste(ImageOps.fit(tile.convert("RGB"), _TILE), (left, top))
        photo.save(folder / f"{number}.jpg", quality=90, subsampling="4:2:0")
    return sorted(folder.iterdir())
