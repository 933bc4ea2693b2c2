"""The stores that several formats share."""

import concurrent.futures
import contextlib
import functools
import hashlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any

import numpy as np
import tensorflow as tf

from kcv_train.data.sources import fs
from kcv_train.data.splits.stored import UNLABELLED, Labels, Part, key_range, sample_key
from kcv_train.data.splits.types import IndexedStore, ShardedStore, Store
from kcv_train.data.stores import shard_index
from kcv_train.data.tf_helpers import plain
from kcv_train.errors import UsageError
from kcv_train.paths import is_remote
from kcv_train.utils.string_list import Texts

#: Records fetched together, which spreads the fixed cost of a call.
_CHUNK = 32
_FINGERPRINTED_FILES = 1000
_SIZED_REMOTE_FILES = 64


def table(values: Any, dtype: tf.DType) -> tf.Tensor:
    """Returns a host tensor that graphs capture by reference, so that none holds a copy."""
    with tf.init_scope(), tf.device("CPU:0"):
        return tf.constant(values, dtype)


def digest(*arrays: np.ndarray) -> str:
    result = hashlib.sha256()
    for values in arrays:
        result.update(np.ascontiguousarray(values).data)
    return result.hexdigest()


def _stamp(path: str) -> int:
    return hash(tuple(fs.stamp(path) or [fs.size(path)])) % 2**64


def read_or_empty(
    records: tf.data.Dataset,
    read: Callable[[tf.Tensor], tf.Tensor],
    parallel: int,
    locate: Callable[[tf.Tensor], tf.Tensor] = tf.identity,
) -> tf.data.Dataset:
    """Maps record numbers to (number, image), with an empty string where reading fails.

    `locate` maps a chunk of numbers to what `read` takes, one by one.

    A graph cannot catch an error, only drop the element that raised it. So each chunk is read as a
    small dataset, and what survives is laid over a row of empty strings.
    """

    @plain
    def attempt(place: tf.Tensor, record: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return place, read(record)

    @plain
    def fetch(chunk: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        places = tf.range(tf.size(chunk))
        wanted = tf.data.Dataset.from_tensor_slices((places, locate(chunk)))
        attempts = wanted.map(attempt).ignore_errors()
        # The leading blank makes a batch even if every read fails; a real image overwrites it.
        blank = tf.data.Dataset.from_tensors((0, b""))
        found, images = blank.concatenate(attempts).batch(_CHUNK + 1).get_single_element()
        return chunk, tf.dynamic_stitch([places, found], [tf.fill(tf.shape(chunk), b""), images])

    chunks = records.batch(_CHUNK).map(fetch, num_parallel_calls=parallel, deterministic=True)
    return chunks.unbatch()


def read_in_python(
    records: tf.data.Dataset, read: Callable[[np.ndarray], np.ndarray], spec: tf.TensorSpec
) -> tf.data.Dataset:
    """Maps record numbers to chunks of (numbers, images), with one call of `read` for each."""

    def fetch(chunk: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        images = tf.numpy_function(read, [chunk], spec.dtype, stateful=False)
        return chunk, tf.ensure_shape(images, [None, *spec.shape])

    return records.batch(_CHUNK).map(fetch, num_parallel_calls=4, deterministic=True)


def _is_absolute(name: str) -> bool:
    return name.startswith("/") or is_remote(name) or (os.name == "nt" and os.path.isabs(name))


def _encoded(path: str) -> bytes:
    """Returns a path's bytes, or none if no file can have that name."""
    try:
        return b"" if "\0" in path else os.fsencode(path)
    except UnicodeError:
        return b""


class FileStore(IndexedStore):
    """A file per image. `names` are relative to `root`, or absolute."""

    def __init__(self, root: str, names: Iterable[str]) -> None:
        self._root, self._names = root.removesuffix("/") + "/", Texts(names)
        self.size = len(self._names)
        self._remote = self.size > 0 and is_remote(self.describe(0))
        count = _SIZED_REMOTE_FILES if self._remote else _FINGERPRINTED_FILES
        sizes = self._each(fs.size, self._spread(count))
        self.mean_bytes = max(1.0, int(sizes.sum()) / max(1, len(sizes)))

    def describe(self, record: int) -> str:
        name = self._names[record]
        return name if _is_absolute(name) else self._root + name

    def _spread(self, count: int) -> range:
        return range(0, self.size, self.size // count + 1)

    def _each(self, measure: Callable[[str], int], records: range) -> np.ndarray:
        def one(record: int) -> int:
            try:
                return measure(self.describe(record))
            except (*fs.READ_ERRORS, ValueError):
                return 0

        if not self._remote:
            return np.fromiter(map(one, records), np.uint64, len(records))
        with concurrent.futures.ThreadPoolExecutor(32) as pool:
            return np.fromiter(pool.map(one, records), np.uint64, len(records))

    @staticmethod
    def _key(path: str) -> int:
        size = fs.size(path)
        start, length = key_range(size)
        if not size:
            return 0
        with fs.open_file(path) if is_remote(path) else open(path, "rb", buffering=0) as file:
            file.seek(start)
            return sample_key(size, file.read(length))

    def keys(self) -> np.ndarray:
        return self._each(self._key, range(self.size))

    @functools.cached_property
    def _fingerprint(self) -> str:
        """Every name, and the content of an even sample: reading all would take too long."""
        names = hashlib.sha256()
        for name in self._names:
            names.update(_encoded(os.path.basename(name) if _is_absolute(name) else name) + b"\0")
        sample = self._each(self._key, self._spread(_FINGERPRINTED_FILES))
        return digest(np.frombuffer(names.digest(), np.uint8), sample)

    def fingerprint(self) -> str:
        return self._fingerprint

    def revision(self) -> str:
        return self._fingerprint + digest(self._each(_stamp, range(self.size)))

    def read(self, records: tf.data.Dataset) -> tf.data.Dataset:
        def paths(chunk: np.ndarray) -> np.ndarray:
            return np.array([_encoded(self.describe(record)) for record in chunk.tolist()], object)

        # As a tensor, the names would be copied twice more.
        def locate(chunk: tf.Tensor) -> tf.Tensor:
            return tf.reshape(tf.numpy_function(paths, [chunk], tf.string, stateful=False), [-1])

        return read_or_empty(records, tf.io.read_file, 32 if self._remote else 4, locate)

    def part(self, labels: Labels) -> Part:
        return Part(self, self.size, labels, self.keys)


class ScannedStore(Store):
    """Shards whose records a scan has found."""

    def __init__(self, shards: Sequence[str], found: Sequence[shard_index.Scan]) -> None:
        self.shards, self.scans = list(shards), list(found)
        self.shard_sizes = np.array([len(scan.keys) for scan in found], np.int64)
        self.starts = np.cumsum(self.shard_sizes) - self.shard_sizes
        total = sum(int(scan.lengths.sum()) for scan in found)
        self.mean_bytes = max(1.0, total / max(1, int(self.shard_sizes.sum())))

    def locate(self, record: int) -> tuple[int, int]:
        """Returns a record's shard and its place in it."""
        shard = int(np.searchsorted(self.starts, record, side="right")) - 1
        return shard, int(record - self.starts[shard])

    def describe(self, record: int) -> str:
        shard, place = self.locate(record)
        return f"{self.shards[shard]}, record {place}"

    def keys(self) -> np.ndarray:
        return shard_index.joined(self.scans, "keys")

    def fingerprint(self) -> str:
        return digest(self.keys())

    def revision(self) -> str:
        return digest(self.keys(), np.fromiter(map(_stamp, dict.fromkeys(self.shards)), np.uint64))

    def part(self, labels: Labels) -> Part:
        codes = {} if labels.numbered else {name: code for code, name in labels.namings[0].items()}
        blank = codes.get(str(UNLABELLED), UNLABELLED)
        if labels.are_given() and blank in labels.values:
            raise UsageError(
                f"{self.describe(labels.record_of(blank))} has no label, or the label -1, which is "
                "out of range. Label it or remove it."
            )
        return Part(self, int(self.shard_sizes.sum()), labels, self.keys)


#: Returns the image of the record with this offset and length in an open shard.
Extract = Callable[[IO[bytes], int, int], bytes]
_DAMAGE = (*fs.READ_ERRORS, ValueError, EOFError)


class RangeStore(ScannedStore, IndexedStore):
    """Local, uncompressed shards. TensorFlow has no op that seeks in a file, so Python reads."""

    def __init__(self, shards: Sequence[str], found: Sequence[shard_index.Scan], extract: Extract):
        super().__init__(shards, found)
        self._extract = extract

    def _image(self, record: int) -> bytes:
        shard, place = self.locate(record)
        scan = self.scans[shard]
        try:
            with open(self.shards[shard], "rb", buffering=0) as file:
                return self._extract(file, int(scan.offsets[place]), int(scan.lengths[place]))
        except _DAMAGE:
            return b""

    def read(self, records: tf.data.Dataset) -> tf.data.Dataset:
        def read(chunk: np.ndarray) -> np.ndarray:
            return np.array([self._image(record) for record in chunk], object)

        return read_in_python(records, read, tf.TensorSpec([], tf.string)).unbatch()


class SequentialStore(ScannedStore, ShardedStore):
    """Shards that Python reads from start to end. `images` yields those of one."""

    def __init__(
        self,
        shards: Sequence[str],
        found: Sequence[shard_index.Scan],
        images: Callable[[str, shard_index.Scan], Iterator[bytes]],
    ) -> None:
        super().__init__(shards, found)
        self._images = images

    def _padded(self, shard: int) -> Iterator[bytes]:
        # Each library has its own errors for a file damaged since its scan.
        with contextlib.suppress(Exception):
            yield from self._images(self.shards[shard], self.scans[shard])
        yield from itertools.repeat(b"")

    def _chunks(self, shard: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        images = self._padded(shard)
        records = self.starts[shard] + np.arange(self.shard_sizes[shard])
        for start in range(0, len(records), _CHUNK):
            chunk = records[start : start + _CHUNK]
            yield chunk, np.array(list(itertools.islice(images, len(chunk))), object)

    def read_shard(self, shard: tf.Tensor) -> tf.data.Dataset:
        signature = (tf.TensorSpec([None], tf.int64), tf.TensorSpec([None], tf.string))
        chunks = tf.data.Dataset.from_generator(
            self._chunks, args=(shard,), output_signature=signature
        )
        return chunks.unbatch()


def byte_store(
    shards: Sequence[str], found: Sequence[shard_index.Scan], extract: Extract
) -> ScannedStore:
    """Returns the best store for records found by offset, in files that may be gzipped."""
    if not is_remote(shards[0]) and not any(scan.notes["gzip"] for scan in found):
        return RangeStore(shards, found, extract)

    def images(path: str, scan: shard_index.Scan) -> Iterator[bytes]:
        with fs.open_file(path) as stored, fs.unzipped(stored, scan.notes["gzip"]) as file:
            for offset, length in zip(scan.offsets.tolist(), scan.lengths.tolist(), strict=True):
                yield extract(file, offset, length)

    return SequentialStore(shards, found, images)
