"""Writes small datasets in each format, and reads a split back without the pipeline."""

import gzip
import io
import json
import struct
import tarfile

import numpy as np
import tensorflow as tf
from PIL import Image

from kcv_train.config import Config
from kcv_train.data.splits import opening
from kcv_train.data.splits.types import IndexedStore, ShardedStore

RECORDIO_MAGIC = bytes.fromhex("0a23d7ce")


def pixels(seed):
    return np.random.default_rng(seed).integers(0, 256, (6, 5, 3), np.uint8)


def png(seed):
    buffer = io.BytesIO()
    Image.fromarray(pixels(seed)).save(buffer, "png")
    return buffer.getvalue()


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def write_folders(root, counts, first_seed=0):
    """Writes `counts[folder]` different images into each folder."""
    seeds = iter(range(first_seed, 10**6))
    for folder, count in counts.items():
        for _, seed in zip(range(count), seeds, strict=False):
            put(root / folder / f"{seed:05}.png", png(seed))
    return root


def example(features):
    def feature(value):
        values = value if isinstance(value, list) else [value]
        values = [v.encode() if isinstance(v, str) else v for v in values]
        kinds = {bytes: "bytes_list", float: "float_list"}
        return {kinds.get(type(values[0]) if values else int, "int64_list"): {"value": values}}

    listed = {key: feature(value) for key, value in features.items()}
    return tf.train.Example(features={"feature": listed}).SerializeToString()


def write_tfrecord(path, records, compression=""):
    tf.io.gfile.makedirs(str(path).rpartition("/")[0])
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for record in records:
            writer.write(example(record))
    return path


def imagenet_records(labels, first_seed=0):
    return [
        {"image/encoded": png(seed), "image/class/label": label}
        for seed, label in enumerate(labels, first_seed)
    ]


def recordio_payload(label, image):
    if isinstance(label, list):
        return struct.pack(f"<IfQQ{len(label)}f", len(label), 0, 0, 0, *label) + image
    return struct.pack("<IfQQ", 0, label, 0, 0) + image


def recordio_record(payload):
    """Frames a payload as dmlc's writer does, cutting it at each aligned magic number."""
    cuts = [i for i in range(0, len(payload), 4) if payload[i : i + 4] == RECORDIO_MAGIC]
    bounds = zip([0, *(cut + 4 for cut in cuts)], [*cuts, len(payload)], strict=True)
    pieces = [payload[start:end] for start, end in bounds]
    flags = [1, *[2] * (len(cuts) - 1), 3] if cuts else [0]
    return b"".join(
        RECORDIO_MAGIC + struct.pack("<I", flag << 29 | len(piece)) + piece + bytes(-len(piece) % 4)
        for flag, piece in zip(flags, pieces, strict=True)
    )


def write_recordio(path, pairs, index=False):
    records = [recordio_record(recordio_payload(label, image)) for image, label in pairs]
    if index:
        offsets = np.cumsum([0, *map(len, records[:-1])])
        put(path.with_suffix(".idx"), "".join(f"{k}\t{o}\n" for k, o in enumerate(offsets)))
    return put(path, b"".join(records))


def tar_bytes(members, **options):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", **options) as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def write_webdataset(path, pairs):
    members = []
    for key, (image, label) in enumerate(pairs):
        members += [(f"{key:04}.cls", str(label).encode()), (f"{key:04}.png", image)]
    data = tar_bytes(members)
    return put(path, gzip.compress(data) if path.suffix.endswith("gz") else data)


def write_parquet(path, pairs, names=None, columns=("image", "label")):
    import pyarrow.parquet

    images = [{"bytes": image, "path": None} for image, _ in pairs]
    table = pyarrow.table(dict(zip(columns, (images, [label for _, label in pairs]), strict=True)))
    if names:
        label = {"names": names, "_type": "ClassLabel"}
        if isinstance(pairs[0][1], list):
            label = {"feature": label, "_type": "List"}
        features = dict(zip(columns, ({"_type": "Image"}, label), strict=True))
        metadata = {"huggingface": json.dumps({"info": {"features": features}})}
        table = table.replace_schema_metadata(metadata)
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(table, path, row_group_size=4)
    return path


def idx_bytes(array):
    code = {"uint8": 0x08, "int16": 0x0B, "int32": 0x0C, "float32": 0x0D}[array.dtype.name]
    header = struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape)
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def to_ram(folder):
    """Copies a folder to TensorFlow's in-memory file system, which stands in for a bucket."""
    for path in folder.rglob("*"):
        if path.is_file():
            tf.io.gfile.makedirs(f"ram:/{path.parent}")
            with tf.io.gfile.GFile(f"ram:/{path}", "wb") as file:
                file.write(path.read_bytes())
    return f"ram:/{folder}"


def find(data, **settings):
    return opening.find_splits(Config(data=data, **settings))


def open_all(data, **settings):
    return opening.open_splits(Config(data=data, **settings))


def images(split):
    """Returns what the store gives for each of the split's records."""
    store = split.store
    if isinstance(store, IndexedStore):
        pairs = list(store.read(tf.data.Dataset.from_tensor_slices(split.records)))
        assert [int(record) for record, _ in pairs] == split.records.tolist()
    else:
        assert isinstance(store, ShardedStore)
        shards = tf.data.Dataset.range(len(store.shard_sizes))
        pairs = list(shards.interleave(store.read_shard, cycle_length=1))
        assert [int(record) for record, _ in pairs] == list(range(store.shard_sizes.sum()))
        pairs = [pairs[record] for record in split.records]
    return [image.numpy() for _, image in pairs]


def names(split):
    """Returns each example's class name or, for multi-label data, its list of them."""
    if split.multi_label:
        return [
            [split.class_names[i] for i in np.flatnonzero(row)] for row in split.labels.toarray()
        ]
    return [split.class_names[label] for label in split.labels]


def places(split):
    return [split.store.describe(record) for record in split.records]
