"""Times the readers: opening a million files, and fetching one record in each format.

    python benchmarks/listing.py [--files 1000000]

The million files are hard links to a thousand small ones, in a temporary folder, so the figures
are those of a warm disk cache. Each listing runs in a process of its own, to give its peak memory.
"""

import argparse
import io
import os
import pathlib
import resource
import struct
import subprocess
import sys
import tarfile
import tempfile
import time

_CLASSES = 1000
_RECORDS, _RECORD_BYTES = 500, 110_000  # The size of a mean ImageNet JPEG.


def peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def write_files(root: pathlib.Path, count: int) -> None:
    """Writes class folders, and beside them a list of the same files."""
    for number in range(_CLASSES):
        (root / "images" / f"n{number:08}").mkdir(parents=True)
        (root / f"{number}.bin").write_bytes(os.urandom(2000))
    with open(root / "list.csv", "w") as listing:
        listing.write("file_name,label\n")
        for number in range(count):
            original, label = divmod(number, _CLASSES)
            name = f"images/n{label:08}/n{label:08}_{number}.JPEG"
            os.link(f"{root}/{original % _CLASSES}.bin", f"{root}/{name}")
            listing.write(f"{name},n{label:08}\n")


def time_opening(path: str) -> None:
    """Times listing the files, holding out a validation part and taking the fingerprint."""
    import tensorflow as tf

    from kcv_train.config import Config
    from kcv_train.data.splits.opening import open_splits
    from kcv_train.data.splits.types import IndexedStore

    imported, start, cpu_start = peak_megabytes(), time.perf_counter(), time.process_time()
    splits = open_splits(Config(data=path))
    store = splits.train.store
    assert isinstance(store, IndexedStore)
    store.fingerprint()
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu_start
    listed = peak_megabytes()
    next(iter(store.read(tf.data.Dataset.range(1))))
    print(
        f"{os.path.basename(path):<10} {len(splits.train) + len(splits.validation):,} files in "
        f"{seconds:.1f} s ({cpu:.1f} s of CPU). Peak MB: {imported:.0f} after imports, "
        f"{listed:.0f} after listing, {peak_megabytes():.0f} after the first read"
    )


def write_formats(root: pathlib.Path) -> list[pathlib.Path]:
    """Writes the same random "images" as files, TFRecords, RecordIO and a tar."""
    import tensorflow as tf

    paths = [root / name for name in ("files", "a.tfrecord", "a.rec", "a.tar")]
    with (
        tf.io.TFRecordWriter(str(paths[1])) as records,
        open(paths[2], "wb") as recordio,
        tarfile.open(paths[3], "w") as tar,
    ):
        for number in range(_RECORDS):
            image, label = os.urandom(_RECORD_BYTES), number % 2
            (paths[0] / str(label)).mkdir(parents=True, exist_ok=True)
            (paths[0] / str(label) / f"{number}.jpg").write_bytes(image)
            example = tf.train.Example()
            example.features.feature["image"].bytes_list.value.append(image)
            example.features.feature["label"].int64_list.value.append(label)
            records.write(example.SerializeToString())
            header = struct.pack("<IIIfQQ", 0xCED7230A, 24 + len(image), 0, label, 0, 0)
            recordio.write(header + image)
            for suffix, data in (("cls", str(label).encode()), ("jpg", image)):
                member = tarfile.TarInfo(f"{number}.{suffix}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
    return paths


def time_reading(path: pathlib.Path, reads: int = 10_000) -> None:
    import numpy as np
    import tensorflow as tf

    from kcv_train.config import Config
    from kcv_train.data.splits.opening import find_splits
    from kcv_train.data.splits.types import IndexedStore

    store = find_splits(Config(data=path))["train"].store
    assert isinstance(store, IndexedStore)
    order = np.random.default_rng(0).integers(_RECORDS, size=2 * reads)
    records = store.read(tf.data.Dataset.from_tensor_slices(order))
    batches = iter(records.map(lambda _, image: tf.strings.length(image)).batch(reads))
    next(batches)
    start = time.process_time()
    assert (next(batches).numpy() == _RECORD_BYTES).all()
    print(f"{path.name:<10} {(time.process_time() - start) / reads * 1e6:.0f} us of CPU a record")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=1_000_000, help="0 times only the reading")
    parser.add_argument("--open", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.open:
        time_opening(args.open)
        return
    with tempfile.TemporaryDirectory() as folder:
        root = pathlib.Path(folder)
        os.environ["KCV_TRAIN_CACHE"] = str(root / "cache")
        if args.files:
            write_files(root, args.files)
            for name in ("images", "list.csv"):
                subprocess.run([sys.executable, __file__, "--open", root / name], check=True)
        for path in write_formats(root):
            time_reading(path)


if __name__ == "__main__":
    main()
