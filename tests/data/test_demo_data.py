import io

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from kcv_train.data.demo import write_demo_records
from kcv_train.data.pack import tfrecord_writer


def read(folder, split):
    shards = sorted(map(str, folder.glob(f"{split}-*")))
    stored = tf.data.TFRecordDataset(shards).as_numpy_iterator()
    return [tf.train.Example.FromString(record).features.feature for record in stored]


def pictures(examples):
    return [Image.open(io.BytesIO(e["image/encoded"].bytes_list.value[0])) for e in examples]


def labels(examples):
    return np.array([e["image/class/label"].int64_list.value[0] for e in examples])


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    write_demo_records(str(folder), image_size=32, train=510, validation=50)
    return folder


def test_has_the_imagenet_layout(demo):
    assert sorted(path.name for path in demo.iterdir()) == [
        "train-00000-of-00002",
        "train-00001-of-00002",
        "validation-00000-of-00001",
    ]
    examples = read(demo, "train")
    assert np.bincount(labels(examples)).tolist() == [0] + [51] * 10
    names = [e["image/class/text"].bytes_list.value[0] for e in examples]
    assert len(set(zip(labels(examples), names, strict=True))) == len(set(names)) == 10
    sizes = [(picture.format, *picture.size) for picture in pictures(examples)]
    assert len(set(sizes)) > 20
    assert sizes == [
        ("JPEG", *e["image/width"].int64_list.value, *e["image/height"].int64_list.value)
        for e in examples
    ]


def test_colour_histograms_tell_the_classes_apart(demo):
    def histograms(examples):
        bins = [
            np.asarray(picture).reshape(-1, 3) // 64 @ [16, 4, 1] for picture in pictures(examples)
        ]
        return np.sqrt([np.bincount(row, minlength=64) / len(row) for row in bins])

    train, validation = read(demo, "train"), read(demo, "validation")
    nearest = (histograms(validation) @ histograms(train).T).argmax(1)
    assert (labels(train)[nearest] == labels(validation)).mean() > 0.8


def test_the_seed_decides_the_files(tmp_path):
    def content(name, seed):
        write_demo_records(str(tmp_path / name), 16, train=10, validation=10, seed=seed)
        return [path.read_bytes() for path in sorted((tmp_path / name).iterdir())]

    assert content("a", 0) == content("b", 0) != content("c", 1)
    train, validation = (pictures(read(tmp_path / "a", split)) for split in ("train", "validation"))
    assert len({picture.tobytes() for picture in train + validation}) == 20


def test_an_interrupted_shard_leaves_no_file(tmp_path):
    def examples():
        yield b"record"
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tfrecord_writer.write_shard(str(tmp_path), "train-00000-of-00001", examples())
    assert not list(tmp_path.iterdir())
