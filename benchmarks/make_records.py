"""Writes the test photos as classic ImageNet-format TFRecords, for the documented small runs.

    python benchmarks/make_records.py DATA /tmp/records

Unlike those of `pack`, the shards are sorted by class and name no classes. `imagenet_sample` has
one photo per class, so its validation shard repeats 100 training photos: it exercises the recipe
and says nothing about accuracy.
"""

import argparse
import csv
import pathlib

import flowers
import tensorflow as tf


def write(folder: pathlib.Path, split: str, photos: flowers.Photos, shards: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for shard in range(shards):
        with tf.io.TFRecordWriter(str(folder / f"{split}-{shard:05d}-of-{shards:05d}")) as writer:
            size = len(photos)
            for path, label in photos[shard * size // shards : (shard + 1) * size // shards]:
                example = tf.train.Example()
                features = example.features.feature
                features["image/encoded"].bytes_list.value.append(path.read_bytes())
                features["image/filename"].bytes_list.value.append(path.name.encode())
                features["image/class/label"].int64_list.value.append(label + 1)
                writer.write(example.SerializeToString())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=pathlib.Path)
    parser.add_argument("output", type=pathlib.Path)
    options = parser.parse_args()

    for split, photos in flowers.splits(options.data / "flowers").items():
        write(options.output / "flowers", split, photos, 5 if split == "train" else 1)

    sample = options.data / "imagenet_sample"
    rows = csv.DictReader((sample / "labels.csv").read_text().splitlines())
    photos = [(sample / row["file_name"], int(row["label"])) for row in rows]
    write(options.output / "imagenet_sample" / "train", "train", photos, 4)
    write(options.output / "imagenet_sample" / "validation", "validation", photos[::5], 1)


if __name__ == "__main__":
    main()
