"""Stores held in memory, and pictures that say which record they are."""

import hashlib
import io

import numpy as np
import tensorflow as tf
from PIL import Image

from kcv_train.config import Config
from kcv_train.data.splits.types import IndexedStore, ShardedStore, Split, StreamStore

#: Leaves a flat picture as it is.
UNCHANGED = Config(image_size=8, randaugment_rounds=0, cutmix_alpha=0)


def encode(pixels, format="PNG", **options):
    file = io.BytesIO()
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(file, format, **options)
    return file.getvalue()


def flat(number):
    """A picture of one colour, from which `numbers` recovers the number."""
    return np.full((10, 12, 3), (number % 256, number // 256, 99), np.uint8)


def numbers(images):
    corner = np.asarray(images)[:, 0, 0].astype(int)
    return (corner[:, 0] + 256 * corner[:, 1]).tolist()


def smooth(height, width, seed=0):
    coarse = np.random.default_rng(seed).integers(20, 236, (5, 6, 3), np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))


class _Held:
    def __init__(self, images):
        self.images = images
        self.mean_bytes = 100.0

    def describe(self, record):
        return f"picture {record}"

    def fingerprint(self):
        return hashlib.sha256(b"".join(map(bytes, self.images))).hexdigest()

    def _fetch(self, records):
        images = tf.constant(self.images)
        return records.map(lambda record: (record, images[record]))


class Indexed(_Held, IndexedStore):
    def read(self, records):
        return self._fetch(records)


class Sharded(_Held, ShardedStore):
    def __init__(self, images, shard_sizes):
        super().__init__(images)
        self.shard_sizes = np.array(shard_sizes)
        self.opened = []

    def read_shard(self, shard):
        def note(shard):
            self.opened.append(int(shard))
            return np.cumsum([0, *self.shard_sizes])[shard : shard + 2]

        start, end = tf.unstack(tf.numpy_function(note, [shard], tf.int64), 2)
        return self._fetch(tf.data.Dataset.range(start, end))


class Stream(_Held, StreamStore):
    def __init__(self, images, labels):
        super().__init__(images)
        self.labels = np.int32(labels)

    def read_pass(self):
        return tf.data.Dataset.from_tensor_slices((self.images, self.labels))


def make_split(store, labels=None, records=None):
    """By default every record belongs, and its class is its number modulo 3."""
    records = np.arange(len(store.images)) if records is None else np.array(records)
    labels = np.int32(records % 3 if labels is None else labels)
    names = tuple(f"class {index}" for index in range(max(labels.max() + 1, 3)))
    return Split("train", store, records, None if isinstance(store, Stream) else labels, names)


def numbered(count):
    return [encode(flat(number)) for number in range(count)]
