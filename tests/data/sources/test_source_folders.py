import gzip
import io
import os
import unicodedata

import numpy as np
import pytest
from support.source_files import (
    find,
    images,
    names,
    open_all,
    places,
    png,
    put,
    tar_bytes,
    write_folders,
)

from kcv_train.errors import UsageError


def test_split_folders_in_any_case(tmp_path):
    counts = {"Train/a": 2, "Train/b": 1, "VALID/b": 1, "test/a": 1, "notes/x": 1}
    found = open_all(write_folders(tmp_path, counts))
    assert names(found.train) == ["a", "a", "b"]
    assert found.validation.labels.tolist() == [1]
    assert names(found.test) == ["a"]


def test_a_class_may_be_called_train(tmp_path):
    write_folders(tmp_path, {"bus": 1, "train": 1, "train/steam": 1})
    assert names(find(tmp_path)["train"]) == ["bus", "train", "train"]


@pytest.mark.parametrize(
    ("train", "test"),
    [("training_set", "test_set"), ("seg_train/seg_train", "seg_test/seg_test"),
     ("train/train", "test/test")],
)  # fmt: skip
def test_splits_as_downloads_name_and_nest_them(tmp_path, train, test):
    counts = {f"{split}/{name}": 1 for split in (train, test) for name in "ab"}
    found = find(write_folders(tmp_path, counts | {"predict": 1}))
    assert {name: names(split) for name, split in found.items()} == {
        "train": ["a", "b"],
        "test": ["a", "b"],
    }


def test_classes_whose_names_mention_splits_stay_classes(tmp_path):
    write_folders(tmp_path, {"bullet_train/images": 1, "test_tube/images": 1, "cat/images": 1})
    assert names(find(tmp_path)["train"]) == ["bullet_train", "cat", "test_tube"]


def test_unlabelled_images_beside_a_split_do_not_make_it_a_class(tmp_path):
    write_folders(tmp_path, {"train/a": 1, "train/b": 1, "unlabelled": 2})
    assert names(find(tmp_path)["train"]) == ["a", "b"]


@pytest.mark.parametrize("other", ["test", "test1"])
def test_splits_without_class_folders_are_not_classes(tmp_path, other):
    with pytest.raises(UsageError, match="named like splits"):
        find(write_folders(tmp_path, {"train": 2, other: 2}))


def test_two_folders_for_one_split_are_refused(tmp_path):
    with pytest.raises(UsageError, match="both the validation split"):
        find(write_folders(tmp_path, {"train/a": 1, "val/a": 1, "valid/a": 1}))


def test_an_unlabelled_test_folder_is_left_out(tmp_path, capsys):
    assert list(find(write_folders(tmp_path, {"train/a": 1, "train/b": 1, "test": 2}))) == ["train"]
    assert "test has no class folders" in capsys.readouterr().err


def test_stray_files_are_neither_images_nor_classes(tmp_path):
    write_folders(tmp_path, {"a": 1, "b": 1})
    for stray in ("a/._00000.png", "__MACOSX/a/x.png", ".ipynb_checkpoints/x.png", "b/.git/x.png"):
        put(tmp_path / stray, png(9))
    for stray in (".DS_Store", "a/Thumbs.db", "a/notes.txt", "b/model.bin", "docs/README"):
        put(tmp_path / stray, b"not an image")
    os.mkfifo(tmp_path / "a" / "pipe")
    split = find(tmp_path)["train"]
    assert split.class_names == ("a", "b")
    assert images(split) == [png(0), png(1)]


def test_awkward_names(tmp_path):
    root = tmp_path / "my [photos] *?"
    files = ["a b/x [1].JPG", "a b/y*.jpeg", "café/no extension", "café/é?.png"]
    files.append(os.fsdecode(b"z/latin\xe9.png"))
    for seed, name in enumerate(files):
        put(root / "train" / name, png(seed))
    put(root / "val" / unicodedata.normalize("NFD", "café") / "x.png", png(9))
    found = open_all(root)
    assert images(found.train) == [png(seed) for seed in range(5)]
    assert names(found.validation) == ["café"]


def test_links_are_followed_and_loops_end(tmp_path):
    root = write_folders(tmp_path / "data", {"a": 1, "b": 1})
    elsewhere = write_folders(tmp_path / "elsewhere", {"c": 1, "d": 1}, 2)
    for link, target in {
        "c": elsewhere / "c",
        "a/linked.png": elsewhere / "d" / "00003.png",
        "a/self": root / "a",
        "a/up": root,
        "a/sibling": root / "b",
        "b/knot": root / "b" / "knot",
        "b/lost.png": tmp_path / "gone.png",
        "loop": root,
    }.items():
        (root / link).symlink_to(target)
    split = find(root)["train"]
    assert names(split) == ["a", "a", "b", "b", "c"]
    assert images(split) == [png(0), png(3), png(1), b"", png(2)]


# The devkit numbers these three 2, 3 and 1, so no offset gives their sorted order.
SYNSETS = ["n01440764", "n02100735", "n02119789"]
DEVKIT = {"n02119789": 1, "n01440764": 2, "n02100735": 3}
TRUTH = [SYNSETS[i] for i in (2, 0, 0, 1)]
NUMBERS = "".join(f"{DEVKIT[synset]}\n" for synset in TRUTH)


def raw_imagenet(root):
    write_folders(root, {f"train/{synset}": 1 for synset in SYNSETS})
    for number in (1, 2, 4):
        put(root / "val" / f"ILSVRC2012_val_{number:08}.JPEG", png(number))
    return root


def with_synsets(root):
    put(root / "synset_labels.txt", "\r\n".join(TRUTH))


def with_map(root):
    put(root / "devkit/data/ILSVRC2012_validation_ground_truth.txt", NUMBERS)
    put(root / "devkit/data/map_clsloc.txt", "".join(f"{s} {n} x\n" for s, n in DEVKIT.items()))


def with_devkit_archive(root):
    import scipy.io

    rows = [(number, synset) for synset, number in DEVKIT.items()]
    meta = io.BytesIO()
    scipy.io.savemat(meta, {"synsets": np.array(rows, [("ILSVRC2012_ID", "O"), ("WNID", "O")])})
    members = {
        "meta.mat": meta.getvalue(),
        "ILSVRC2012_validation_ground_truth.txt": NUMBERS.encode(),
    }
    archive = tar_bytes((f"devkit/data/{name}", data) for name, data in members.items())
    put(root / "ILSVRC2012_devkit_t12.tar.gz", gzip.compress(archive))


@pytest.mark.parametrize("add_labels", [with_synsets, with_map, with_devkit_archive])
def test_raw_imagenet(tmp_path, add_labels):
    add_labels(raw_imagenet(tmp_path))
    assert open_all(tmp_path).validation.labels.tolist() == [2, 0, 1]
    apart = open_all(tmp_path / "train", validation_data=tmp_path / "val")
    assert apart.validation.labels.tolist() == [2, 0, 1]


@pytest.mark.parametrize("level", ["", "ILSVRC", "ILSVRC/Data/CLS-LOC"])
def test_kaggle_imagenet(tmp_path, level):
    write_folders(raw_imagenet(tmp_path / "ILSVRC/Data/CLS-LOC"), {"test": 1})
    rows = [f"ILSVRC2012_val_{n:08},{s} 1 2 3 4 {s} 5 6 7 8 " for n, s in enumerate(TRUTH, 1)]
    put(tmp_path / "LOC_val_solution.csv", "\n".join(["ImageId,PredictionString", *rows[::-1]]))
    found = open_all(tmp_path / level)
    assert found.validation.labels.tolist() == [2, 0, 1]
    assert places(found.validation)[2].endswith("val/ILSVRC2012_val_00000004.JPEG")


def test_imagenet_that_is_not_ready(tmp_path):
    root = raw_imagenet(tmp_path / "a")
    with pytest.raises(UsageError, match=r"val have no labels\. Put the ILSVRC2012 devkit"):
        find(root)
    put(root / "ILSVRC2012_validation_ground_truth.txt", NUMBERS)
    with pytest.raises(UsageError, match="devkit's own numbers"):
        find(root)
    put(root / "synset_labels.txt", "\n".join(TRUTH[:3]))
    with pytest.raises(UsageError, match=r"gives no class for .*00000004\.JPEG"):
        find(root)
    with pytest.raises(UsageError, match="Unpack the training tar"):
        find(put(tmp_path / "b" / "ILSVRC2012_img_train.tar", b"").parent)
