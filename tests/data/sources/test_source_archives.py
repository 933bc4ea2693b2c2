"""RecordIO, WebDataset, parquet and IDX: what is particular to each."""

import tarfile

import numpy as np
import pytest
from support.source_files import (
    RECORDIO_MAGIC,
    find,
    idx_bytes,
    images,
    names,
    open_all,
    png,
    put,
    tar_bytes,
    write_parquet,
    write_recordio,
    write_webdataset,
)

from kcv_train.errors import UsageError


def pairs(*labels):
    return [(png(seed), label) for seed, label in enumerate(labels)]


def test_recordio_joins_parts_and_keeps_trailing_zeros(tmp_path):
    image = b"abcd" + RECORDIO_MAGIC * 2 + b"e" + RECORDIO_MAGIC + b"\0\0"
    path = write_recordio(tmp_path / "a.rec", [(image, 0), (b"plain", 1)])
    assert path.read_bytes()[7] >> 5 == 1
    assert images(find(path)["train"]) == [image, b"plain"]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (([2], [0]), [2, 0]),
        (([0, 0, 1], [1, 0, 0]), [2, 0]),
        (([1, 0, 1], [0, 1, 0]), [[1, 0, 1], [0, 1, 0]]),
        (([0, 2], [1, -1]), [[1, 0, 1], [0, 1, 0]]),
        (([0, 2], [1]), [[1, 0, 1], [0, 1, 0]]),
    ],
)
def test_recordio_label_arrays(tmp_path, labels, expected):
    split = find(write_recordio(tmp_path / "a.rec", pairs(*labels)))["train"]
    assert (split.labels.toarray() if split.multi_label else split.labels).tolist() == expected
    assert images(split) == [png(0), png(1)]


def test_the_recordio_index_selects_records_and_reveals_a_cut(tmp_path):
    path = write_recordio(tmp_path / "a.rec", pairs(0, 1, 2), index=True)
    first, _, last = (tmp_path / "a.idx").read_text().splitlines()
    put(tmp_path / "a.idx", f"{first}\r\n{last}\r\n")
    assert images(find(path)["train"]) == [png(0), png(2)]
    put(path, path.read_bytes()[: int(last.split()[1])])
    with pytest.raises(UsageError, match=r"a\.idx, line 2 .*a\.rec is cut off"):
        find(path)


def test_recordio_labels_must_be_whole(tmp_path):
    with pytest.raises(UsageError, match=r"a\.rec, record 1 has the labels \[0.5\]"):
        find(write_recordio(tmp_path / "a.rec", pairs(0, 0.5)))


def test_webdataset_keys_fields_and_names_that_point_outside(tmp_path):
    members = [
        ("./v1.0/a.cls", b"1\n"),
        ("./v1.0/._a.jpg", b"resource fork"),
        ("./v1.0/a.JPG", png(0)),
        ("./v1.0/a.mask.png", png(9)),
        ("../b.json", b'{"label": 0}'),
        ("../b.png", png(1)),
        ("README.md", b"text"),
    ]
    path = put(tmp_path / "in" / "a.tar", tar_bytes(members))
    split = find(path)["train"]
    assert (images(split), split.labels.tolist()) == ([png(0), png(1)], [1, 0])
    assert sorted(tmp_path.rglob("*")) == [path.parent, path]


def test_webdataset_ranges_and_named_labels(tmp_path):
    for shard, label in enumerate(("sea lion", "ant", "ant")):
        write_webdataset(tmp_path / f"s-{shard:03}.tar", pairs(label))
    assert names(find(f"{tmp_path}/s-{{000..001}}.tar")["train"]) == ["sea lion", "ant"]
    with pytest.raises(UsageError, match=r"s-003\.tar is missing"):
        find(f"{tmp_path}/s-{{000..003}}.tar")


def huge(kind):
    info = tarfile.TarInfo("a.png")
    info.size, info.type = 2**32, kind
    return info.tobuf() + bytes(1024)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (tar_bytes([("a.png", b"x"), ("a.png", b"y")]), "has a.png twice"),
        (tar_bytes([("a.cls", b"1"), ("b.png", b"y")]), "has a label but no image"),
        (tar_bytes([("cats/a.png", b"x")]), "archive of class folders"),
        (tar_bytes([("a.cls", b"x"), ("a.png", b"x"), ("b.png", b"y")]), "record 1 has no label"),
        (huge(tarfile.REGTYPE), "claims 4,294,967,296 bytes"),
        (huge(tarfile.XHDTYPE), "claims 4,294,967,296 bytes|cut off, damaged"),
    ],
    ids=range(6),
)
def test_webdataset_faults(tmp_path, data, message):
    with pytest.raises(UsageError, match=message):
        find(put(tmp_path / "a.tar", data))


def test_parquet_classes_columns_and_row_groups(tmp_path):
    classes, columns = ["z", "y", "x"], ("img", "fine_label")
    write_parquet(tmp_path / "cfg" / "train-0.parquet", pairs(*[2, 0, 1] * 3), classes, columns)
    write_parquet(tmp_path / "cfg" / "val-0.parquet", pairs(0), classes[::-1], columns)
    write_parquet(tmp_path / "cfg" / "test-0.parquet", pairs(-1, -1), classes, columns)
    found = open_all(tmp_path)
    assert found.train.class_names == ("z", "y", "x")
    assert found.validation.labels.tolist() == [2]
    assert found.test is None
    assert found.train.store.shard_sizes.tolist() == [4, 4, 1]
    assert found.train.store.describe(5).endswith("train-0.parquet, row 5")


def test_parquet_label_lists_and_images_by_path(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", pairs([0, 2], []), ["a", "b", "c"])
    assert names(find(path)["train"]) == [["a", "c"], []]

    import pyarrow.parquet

    put(tmp_path / "x.png", png(1))
    cells = [{"bytes": png(0), "path": "unused"}, {"bytes": None, "path": "x.png"}, None]
    pyarrow.parquet.write_table(pyarrow.table({"image": cells, "Class": list("bab")}), path)
    split = find(path)["train"]
    assert (images(split), names(split)) == ([png(0), png(1), b""], ["b", "a", "b"])


def test_parquet_faults(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", pairs(0), columns=("image", "width"))
    with pytest.raises(UsageError, match=r"a\.parquet has the columns image, width"):
        find(path)
    with pytest.raises(UsageError, match=r"a\.parquet is cut off"):
        find(put(path, path.read_bytes()[:-10]))


def test_idx_faults(tmp_path):
    path = put(tmp_path / "train-images.idx3-ubyte", idx_bytes(np.zeros((3, 2, 2), np.uint8)))
    with pytest.raises(UsageError, match=r"train-labels\.idx1-ubyte is missing"):
        find(tmp_path)
    put(tmp_path / "train-labels.idx1-ubyte", idx_bytes(np.uint8([0, 1])))
    with pytest.raises(UsageError, match="3 images but 2 labels"):
        find(tmp_path)
    with pytest.raises(UsageError, match="over the limit of 16 GiB"):
        find(put(path, b"\0\0\x08\3" + b"\xff" * 12))
