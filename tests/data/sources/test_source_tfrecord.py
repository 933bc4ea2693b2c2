import json
import os
import struct

import pytest
from support.source_files import (
    find,
    imagenet_records,
    images,
    names,
    open_all,
    png,
    put,
    write_tfrecord,
)

from kcv_train.data.sources import tfrecord
from kcv_train.errors import UsageError

TRAIN, VALIDATION = "train-00000-of-00001", "validation-00000-of-00001"


@pytest.fixture
def folder(tmp_path):
    write_tfrecord(tmp_path / TRAIN, imagenet_records([1, 2, 3, 1]))
    write_tfrecord(tmp_path / VALIDATION, imagenet_records([3, 1], 10))
    return tmp_path


def test_split_folders_and_one_based_labels(tmp_path, capsys):
    write_tfrecord(tmp_path / "train" / "part-00000-of-00002", imagenet_records([1, 2]))
    write_tfrecord(tmp_path / "train" / "part-00001-of-00002", imagenet_records([3], 2))
    write_tfrecord(tmp_path / "Validation" / VALIDATION, imagenet_records([3]))
    put(tmp_path / "train" / "._part-00000-of-00002", b"resource fork")
    found = open_all(tmp_path)
    assert found.train.labels.tolist() == [0, 1, 2]
    assert found.validation.labels.tolist() == [2]
    assert found.train.store.describe(2) == f"{tmp_path}/train/part-00001-of-00002, record 0"
    assert "first class is 1. If it is 0, give --label_base 0" in capsys.readouterr().err
    assert open_all(tmp_path, label_base=0).train.labels.tolist() == [1, 2, 3]
    assert "assuming" not in capsys.readouterr().err


def test_counts_are_cached_until_the_shard_changes(folder, monkeypatch, tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("KCV_TRAIN_CACHE", str(cache))
    scanned, payloads = [], tfrecord.payloads
    monkeypatch.setattr(
        tfrecord, "payloads", lambda file, path: scanned.append(path) or payloads(file, path)
    )

    def scans():
        scanned.clear()
        return open_all(folder).train.labels.tolist(), sorted(map(os.path.basename, scanned))

    assert scans() == ([0, 1, 2, 0], [TRAIN, VALIDATION])
    assert scans() == ([0, 1, 2, 0], [])
    write_tfrecord(folder / TRAIN, imagenet_records([1, 2, 3, 2]))  # The same size as before.
    assert scans() == ([0, 1, 2, 1], [TRAIN])
    for file in cache.rglob("*.npz"):
        file.write_bytes(file.read_bytes()[:200])
    assert scans() == ([0, 1, 2, 1], [TRAIN, VALIDATION])
    monkeypatch.setenv("KCV_TRAIN_CACHE", str(folder / TRAIN))  # Nothing can be written there.
    assert scans() == ([0, 1, 2, 1], [TRAIN, VALIDATION])


def test_classes_are_named_by_text_or_else_synset(tmp_path):
    def write(name, labels, texts):
        rows = imagenet_records(labels)
        for row, label, text in zip(rows, labels, texts, strict=True):
            row |= {"image/class/text": text, "image/class/synset": f"n0{label}"}
        write_tfrecord(tmp_path / name, rows)

    write(TRAIN, [1, 2, 3], ["tench", "crane", "kite"])
    write(VALIDATION, [1], ["kite"])
    found = open_all(tmp_path)
    assert found.train.class_names == ("tench", "crane", "kite")
    assert found.validation.labels.tolist() == [2]
    write(TRAIN, [1, 2, 3], ["tench", "crane", "crane"])
    write(VALIDATION, [3], ["crane"])
    assert names(open_all(tmp_path).validation) == ["n03"]


def test_text_labels_and_label_lists(tmp_path):
    path = write_tfrecord(tmp_path / "a.tfrecord", [{"image": png(0), "label": n} for n in "ba"])
    assert names(find(path)["train"]) == ["b", "a"]
    write_tfrecord(path, imagenet_records([[1, 3], [], [2]]))
    assert find(path)["train"].labels.toarray().tolist() == [[1, 0, 1], [0, 0, 0], [0, 1, 0]]


def test_a_damaged_image_costs_only_its_own_record(folder):
    data = bytearray((folder / TRAIN).read_bytes())
    data[data.index(png(1)) + 50] ^= 1
    put(folder / TRAIN, data)
    assert images(open_all(folder).train) == [png(0), b"", png(2), png(3)]


def oversized(_):
    length = struct.pack("<Q", 2**40)
    crc = 0xFFFFFFFF
    for bit in range(64):
        crc = crc >> 1 ^ (0x82F63B78 if (crc ^ 2**40 >> bit) & 1 else 0)
    crc ^= 0xFFFFFFFF
    return length + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-3], "is cut off in record 3"),
        (lambda data: data + b"\1", "is cut off in record 4"),
        (lambda data: data + bytes(40), "is damaged at record 4"),
        (lambda data: b"<html>Access denied</html>", "is not a TFRecord file"),
        (lambda data: b"", "is empty"),
        (oversized, "record 0 claims 1,099,511,627,776 bytes; the limit is 512 MiB"),
    ],
)
def test_a_broken_shard_is_named(folder, change, message):
    put(folder / TRAIN, change((folder / TRAIN).read_bytes()))
    with pytest.raises(UsageError, match=f"{TRAIN},? {message}"):
        open_all(folder)


def test_a_cut_off_gzipped_shard_is_named(tmp_path):
    path = write_tfrecord(tmp_path / "a.tfrecord.gz", imagenet_records([1, 2]), "GZIP")
    with pytest.raises(UsageError, match=r"a\.tfrecord\.gz is cut off"):
        find(put(path, path.read_bytes()[:-20]))


@pytest.mark.parametrize(
    ("name", "rows", "message"),
    [
        (TRAIN, [{"jpeg": b"x", "y": 1}], "record 0 has the feature keys jpeg, y. It needs image/"),
        (TRAIN, [*imagenet_records([1]), {"image/encoded": b"x"}], "record 1 has the feature keys"),
        (TRAIN, [{"image": [1, 2], "label": 1}], "record 0: `image` must hold the bytes"),
        (TRAIN, imagenet_records([1, 0.5]), r"record 1 has the label \[0.5\]"),
        (TRAIN, imagenet_records([1, 3, -5]), "record 2 has the label -5, which is out of range"),
        (TRAIN, imagenet_records([1, 3, -1]), "record 2 has no label"),
        (TRAIN, imagenet_records([1, 2**40]), "record 1 has the label 1099511627776, which is out"),
        (TRAIN, imagenet_records([1, 3, 1001]), "record 2 has the label 1001, which is out of"),
        (VALIDATION, imagenet_records([1, 4]), "record 1 has the label 4, which is out of range"),
        (VALIDATION, imagenet_records([0]), "record 0 has the label 0, .* numbered 1 to 3"),
    ],
)
def test_a_wrong_record_is_named(folder, name, rows, message):
    write_tfrecord(folder / name, rows)
    with pytest.raises(UsageError, match=f"{name}, {message}"):
        open_all(folder)


def test_label_zero_is_an_error_only_if_the_base_is_one(folder):
    write_tfrecord(folder / TRAIN, imagenet_records([1, 0, 3]))
    assert open_all(folder).train.labels.tolist() == [1, 0, 3]
    with pytest.raises(UsageError, match=f"{TRAIN}, record 1 has the label 0"):
        open_all(folder, label_base=1)


def test_data_format_reads_shards_with_unusual_names(tmp_path):
    write_tfrecord(tmp_path / "part7", imagenet_records([1, 2]))
    assert len(find(tmp_path, data_format="tfrecord")["train"]) == 2


def test_missing_and_mixed_shards(tmp_path):
    for shard in (0, 2):
        write_tfrecord(tmp_path / f"train-0000{shard}-of-00003", imagenet_records([1, 2]))
    with pytest.raises(UsageError, match="train-00001-of-00003 is missing: 2 of 3"):
        find(tmp_path)
    assert len(find(f"{tmp_path}/train-*")["train"]) == 4
    for name in ("train-00001-of-00003", TRAIN):
        write_tfrecord(tmp_path / name, imagenet_records([1, 2]))
    with pytest.raises(UsageError, match="mixes two sets of shards"):
        find(tmp_path)


def write_manifest(folder, **changes):
    manifest = {
        "format_version": 1,
        "complete": True,
        "class_names": ["z", "y", "x", "unused"],
        "multi_label": False,
        "splits": {
            "train": {"count": 4, "shards": {TRAIN: 4}},
            "validation": {"count": 2, "shards": {VALIDATION: 2}},
        },
    }
    put(folder / "manifest.json", json.dumps(manifest | changes))


def test_the_manifest_gives_classes_and_kind_of_label(folder):
    write_manifest(folder)
    found = open_all(folder)
    assert found.train.class_names == ("z", "y", "x", "unused")
    assert names(found.validation) == ["x", "z"]
    write_manifest(folder, multi_label=True)
    assert names(open_all(folder).validation) == [["x"], ["z"]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"complete": False}, "incomplete pack"),
        ({"format_version": 2}, "format version 2.*Upgrade"),
        ({"splits": 3}, "manifest.json is damaged"),
        (
            {"splits": {"train": {"shards": {TRAIN: 5}}}},
            f"{TRAIN} holds 4 records but should hold 5",
        ),
        ({"splits": {"train": {"shards": {"gone": 5}}}}, "gone is missing"),
        ({"class_names": ["a", "b"]}, "record 2 has the label 3, which is out of range"),
    ],
)
def test_a_manifest_that_does_not_hold(folder, changes, message):
    write_manifest(folder, **changes)
    with pytest.raises(UsageError, match=message):
        open_all(folder)


@pytest.mark.parametrize("keys", [("image", "label"), ("image/encoded", "image/class/label")])
def test_rows_of_flags_are_not_class_numbers(tmp_path, keys):
    def read(*rows):
        records = [dict(zip(keys, (png(0), row), strict=True)) for row in rows]
        return find(write_tfrecord(tmp_path / f"{len(rows)}.tfrecord", records))["train"]

    assert names(read([0, 0, 1], [1, 0, 0])) == ["2", "0"]
    assert names(read([1, 0, 1], [0, 1, 0], [0, 0, 0])) == [["0", "2"], ["1"], []]


def test_a_pattern_that_misses_a_shard_warns(tmp_path, capsys):
    for number in (0, 2):
        write_tfrecord(tmp_path / f"train-{number}-of-3", imagenet_records([1, 2]))
    assert len(find(tmp_path / "train-*")["train"]) == 4
    assert "train-1-of-3 is missing" in capsys.readouterr().err
