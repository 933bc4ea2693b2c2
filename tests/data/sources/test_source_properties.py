"""Seeded property tests of the parsers: round trips, cut-off input and damaged input."""

import contextlib
import csv
import io
import itertools
import json
import tarfile

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support.source_files import (
    RECORDIO_MAGIC,
    find,
    idx_bytes,
    imagenet_records,
    png,
    put,
    recordio_record,
    tar_bytes,
    write_recordio,
    write_tfrecord,
    write_webdataset,
)

from kcv_train.data.sources import idx, recordio, tfrecord, webdataset
from kcv_train.data.tables import table_files, text_tables
from kcv_train.errors import UsageError

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
blobs = st.lists(st.binary(max_size=9) | st.just(RECORDIO_MAGIC), max_size=6).map(b"".join)
payload_lists = st.lists(blobs, min_size=1, max_size=5)
cells = st.text(st.sampled_from("ab é,;|\t\"'0"), max_size=6).map(lambda text: f"x{text}x")


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("properties")


def check_cuts(parse, data, ends, payloads, cut):
    """A cut between records gives those before it; any other cut is an error."""
    assert parse(data) == payloads
    cut = cut % len(data)
    if cut in (0, *ends):
        assert parse(data[:cut]) == payloads[: [0, *ends].index(cut)]
    else:
        with pytest.raises(UsageError, match="cut off"):
            parse(data[:cut])


@seeded
@given(payloads=payload_lists, cut=st.integers(0, 10**4))
def test_tfrecord_preprocessing_against_tensorflow(scratch, payloads, cut):
    with tf.io.TFRecordWriter(str(scratch / "framed")) as writer:
        for payload in payloads:
            writer.write(payload)
    ends = list(itertools.accumulate(len(payload) + 16 for payload in payloads))

    def parse(data):
        return [payload for _, payload in tfrecord.payloads(io.BytesIO(data), "x")]

    check_cuts(parse, (scratch / "framed").read_bytes(), ends, payloads, cut)


@seeded
@given(payloads=payload_lists, cut=st.integers(0, 10**4))
def test_recordio_preprocessing(payloads, cut):
    records = [recordio_record(payload) for payload in payloads]

    def parse(data):
        return [payload for _, _, payload in recordio.payloads(io.BytesIO(data), "x")]

    check_cuts(
        parse, b"".join(records), list(itertools.accumulate(map(len, records))), payloads, cut
    )


@seeded
@given(
    payloads=payload_lists,
    stem=st.sampled_from(["a", "é", "long/" * 30 + "a"]),
    dialect=st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
    cut=st.integers(0, 10**5),
)
def test_tar_members(payloads, stem, dialect, cut):
    members = [(f"{stem}{number}.png", payload) for number, payload in enumerate(payloads)]
    data = tar_bytes(members, format=dialect)
    found = list(webdataset.members(io.BytesIO(data), "x", [".png"]))
    assert [(name, content) for name, _, content in found] == members
    assert all(data.startswith(content, offset) for _, offset, content in found)
    with pytest.raises(UsageError, match="cut off"):
        short = data[: cut % (found[-1].offset + 512)]
        list(webdataset.members(io.BytesIO(short), "x", [".png"]))


@seeded
@given(
    array=arrays.arrays(
        st.sampled_from([np.uint8, np.int16, np.int32, np.float32]), arrays.array_shapes(max_side=3)
    ),
    cut=st.integers(0, 10**4),
)
def test_idx_arrays(scratch, array, cut):
    data = idx_bytes(array)
    np.testing.assert_array_equal(
        idx.read_array(str(put(scratch / "idx", data))), array, strict=True
    )
    with pytest.raises(UsageError, match=r"cut off|not an IDX file"):
        idx.read_array(str(put(scratch / "idx", data[: cut % len(data)])))


@seeded
@given(
    rows=st.lists(st.tuples(cells, cells), min_size=1, max_size=5),
    delimiter=st.sampled_from(",;\t"),
    ending=st.sampled_from(["\n", "\r\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_tables_against_the_csv_and_json_modules(scratch, rows, delimiter, ending, quoting):
    rows = [(f"{file}.png", label) for file, label in rows]
    expected = {"file": [row[0] for row in rows], "label": [row[1] for row in rows]}
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator=ending, quoting=quoting)
    writer.writerows([("file", "label"), *rows])
    table = text_tables.parse(text.getvalue(), "x")
    assert {column.name: list(column.cells) for column in table.columns} == expected
    lines = ending.join(json.dumps({"file": file, "label": label}) for file, label in rows)
    (table,) = table_files.read(str(put(scratch / "a.jsonl", lines)))
    assert {column.name: list(column.cells) for column in table.columns} == expected
    assert list(table.lines) == list(range(1, len(rows) + 1))


PAIRS = [(png(seed), seed) for seed in range(3)]
SAMPLES = {
    "a.tfrecord": lambda path: write_tfrecord(path, imagenet_records([1, 2, 3])),
    "a.tfrecord.gz": lambda path: write_tfrecord(path, imagenet_records([1, 2, 3]), "GZIP"),
    "a.rec": lambda path: write_recordio(path, PAIRS),
    "a.tar": lambda path: write_webdataset(path, PAIRS),
    "a.tgz": lambda path: write_webdataset(path, PAIRS),
    "a.csv": lambda path: put(path, 'file,label\nx.png,a\nx.png,"b;c"\nx.png,1\n'),
    "a.jsonl": lambda path: put(path, '{"file": "x.png", "label": ["a", 2]}\n' * 3),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_damage_gives_data_or_a_usage_error(tmp_path, name):
    put(tmp_path / "x.png", png(0))
    whole = SAMPLES[name](tmp_path / name).read_bytes()
    random, refused = np.random.default_rng(0), 0
    for trial in range(150):
        data = bytearray(whole)
        place = random.integers(len(whole.rstrip(b"\0")))
        if trial % 3:
            data[place] = random.integers(256)
        else:
            del data[place:]
        refused += 1
        with contextlib.suppress(UsageError):
            assert len(find(put(tmp_path / f"{trial}{name}", data))["train"]) <= 3
            refused -= 1
    assert refused
