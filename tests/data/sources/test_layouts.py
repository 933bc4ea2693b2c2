"""Datasets in the shapes that people have them: what is guessed, what is said, and the flags."""

import collections
import itertools
import json
import re
import shlex

import pytest
from support.source_files import find, images, names, open_all, places, png, put, write_folders

from kcv_train.cli import flags
from kcv_train.config import LAYOUT, Config
from kcv_train.errors import UsageError


def counts(found):
    """Returns each split's images per class."""
    return {
        name: dict(collections.Counter(itertools.chain(*names(s)) if s.multi_label else names(s)))
        for name, s in found.items()
    }


def each(count, classes):
    return dict.fromkeys(classes.split(","), count)


def suggested(message, flag):
    """Returns the setting that a message first suggests, as a shell would pass it."""
    value = re.search(rf"--{flag} ('[^']+'|[^\s]+?)[.,]?(\s|$)", str(message))[1]
    return flags.parse([f"--{flag}", *shlex.split(value)], flags.of_settings(LAYOUT))[0]


SYNSETS = "n90000001,n90000002,n90000003"
CARDS = "ace of clubs,ace of hearts,king of clubs,king of hearts"
STAGES = "Early Stage,Late Stage,Spoilt"
WITHOUT_FLAGS = {
    "fastai-is-valid/list.csv": {"train": each(6, SYNSETS), "validation": each(2, SYNSETS)},
    "cards/cards.csv": {
        "train": each(2, CARDS),
        "validation": each(1, CARDS),
        "test": each(1, CARDS),
    },
    "onehot-target": {"train": each(4, "bow,arrow,target")},
    "trainset": {"train": each(4, "cat,dog"), "test": each(4, "cat,dog")},
    "vehicles-nested": {"train": each(8, "boat,car,train")},
    "tiny-imagenet": {"train": each(8, SYNSETS), "validation": each(2, SYNSETS)},
    "roboflow": {"train": each(8, STAGES), "validation": each(2, STAGES), "test": each(2, STAGES)},
    "planet-tags": {
        "train": {"forest": 16, "sunny": 12, "overcast": 4} | each(8, "farm,mist,river")
    },
    "tif-ids": {"train": each(12, "0,1")},
    "train-train": {"train": each(12, "0,1")},
    "extension-case": {"train": each(4, "cat,frog,ship")},
    "aptos": {"train": each(6, "0,1,2,3")},
    "imet": {"train": each(8, "0,1,2,3,4")},
    "space-list/train.txt": {"train": each(8, "0,1,2")},
    "cub": {"train": each(8, "001.Red_Bird,002.Green_Bird,003.Blue_Bird")},
    "excel": {"train": each(1, "cat,dog")},
    "heic": {"train": each(10, "cat,ship")},
    "comma-names": {
        "train": {f"{a}, {b}": 3 for a in ("Apple", "Pear") for b in ("scab", "healthy")}
    },
    "test-as-class": {"train": each(12, "nok,ok")},
}


@pytest.mark.parametrize("case", WITHOUT_FLAGS)
def test_real_shapes_need_no_flag(shared_data, case, capsys):
    found = find(shared_data / "layouts" / case)
    assert counts(found) == WITHOUT_FLAGS[case]
    assert all(all(images(split)) for split in found.values())
    doubtful = case in ("comma-names", "test-as-class", "vehicles-nested", "tiny-imagenet", "cub")
    assert ("Warning" in capsys.readouterr().err) == doubtful


@pytest.mark.parametrize(
    ("case", "flag", "expected"),
    [
        ("oxford-pets", "label_column", {"train": each(6, "1,2,3"), "test": each(2, "1,2,3")}),
        ("dogs-vs-cats", "label_pattern", {"train": each(12, "cat,dog")}),
    ],
)
def test_the_advice_for_real_shapes_works(shared_data, case, flag, expected):
    with pytest.raises(UsageError) as error:
        find(shared_data / "layouts" / case)
    assert counts(find(shared_data / "layouts" / case, **suggested(error.value, flag))) == expected


def test_real_tables_of_patients(shared_data, capsys):
    with pytest.raises(UsageError, match=r"--label_column dx +\(3 values: aa, bb, cc\)"):
        find(shared_data / "layouts/ham10000")
    found = find(shared_data / "layouts/ham10000", label_column="dx")
    assert counts(found) == {"train": each(8, "aa,bb,cc")}
    assert "Not used: the columns `lesion_id`, `dx_type`" in capsys.readouterr().err
    for path in ("chexpert", "chexpert/Chest-small"):
        found = find(shared_data / "layouts" / path)
        assert counts(found)["train"] == {"No Finding": 6, "Alpha": 12, "Beta": 12}
        assert found["train"].multi_label and len(found["validation"]) == 8
        assert "has -1 in `Beta`. It is not a positive" in capsys.readouterr().err


@pytest.fixture
def listed(tmp_path):
    """Writes a table whose rows name the images 0.png, 1.png and so on, and reads its folder."""

    def read(header, *rows, name="labels.csv", folder="pics", **settings):
        for number in range(len(rows)):
            put(tmp_path / folder / f"{number}.png", png(number))
        lines = [f"{number}.png,{row}" for number, row in enumerate(rows)]
        put(tmp_path / name, "\n".join([f"file,{header}", *lines]))
        return {split: names(found) for split, found in find(tmp_path, **settings).items()}

    return read


@pytest.mark.parametrize(
    ("header", "cells", "held"),
    [
        ("partition", ("Train", "train", "VAL"), "validation"),
        ("Usage", ("Training", "Training", "PublicTest"), "test"),
        ("is_valid", ("False", "False", "True"), "validation"),
        ("isTest", ("0", "", "1"), "test"),
        ("is_training_image", ("1", "1", "0"), "test"),
        ("is_train,is_val", ("1,0", "1,0", "0,1"), "validation"),
    ],
)
def test_a_split_column_is_known_by_its_content(listed, header, cells, held):
    rows = [f"{label},{cell}" for label, cell in zip("aba", cells, strict=True)]
    assert listed(f"label,{header}", *rows) == {"train": ["a", "b"], held: ["a"]}
    assert listed(f"label,{header}", *rows, split_column="none") == {"train": ["a", "b", "a"]}


def test_any_column_can_be_named_as_the_split(listed):
    rows = ("a,0,0", "b,0,0", "a,1,1", "b,1,2")
    assert listed("label,held,part", *rows, split_column=3) == {
        "train": ["a", "b"],
        "validation": ["a", "b"],
    }
    found = listed("label,held,part", *rows, split_column="part")
    assert found == {"train": ["a", "b"], "validation": ["a"], "test": ["b"]}


def test_a_column_called_train_may_be_a_class(listed):
    assert listed("boat,train", "1,0", "0,1") == {"train": ["boat", "train"]}
    found = listed("boat,car,train", "1,1,0", "0,0,1", "1,0,1")
    assert found == {"train": [["boat", "car"], ["train"], ["boat", "train"]]}
    found = listed("boat,car,train", "1,0,1", "0,1,1", "1,0,0")
    assert found == {"train": ["boat", "car"], "test": ["boat"]}


def test_a_stray_cell_or_a_total_among_class_columns(tmp_path):
    write_folders(tmp_path, {"im": 6})
    rows = "id,bow,target\n" + "".join(f"0000{n},{n % 2},{1 - n % 2}\n" for n in range(6))
    for text in (rows + "Total,3,3\n", rows.replace(",1,", ",\uff11,")):
        found = find(put(tmp_path / "labels.csv", text))
        assert counts(found) == {"train": each(3, "bow,target")}
    with pytest.raises(UsageError, match="line 3 has 'ca 1' in `bow`"):
        find(put(tmp_path / "labels.csv", rows.replace("1,1,", "1,ca 1,")))


def test_utf8_is_never_taken_for_windows_1252(listed):
    assert listed("label", "掉隔沮盒", "Möwe", "dog")["train"] == ["掉隔沮盒", "Möwe", "dog"]


def test_flags_beside_a_label_column(listed, capsys):
    rows = ("1,1", "0,1", "0,0")
    assert listed("label,is_blurry", *rows) == {"train": ["1", "0", "0"]}
    chosen = suggested(capsys.readouterr().err, "label_column")
    found = listed("label,is_blurry", *rows, **chosen)
    assert found == {"train": [["is_blurry", "label"], ["is_blurry"], []]}


@pytest.mark.parametrize("wanted", ["b,c,d", "3-5", [3, "C", 5]])
def test_label_columns_by_name_number_or_range(listed, wanted):
    found = listed("a,b,c,d", "1,1,0,0", "1,0,1,0", "0,0,0,1", label_column=wanted)
    assert found == {"train": ["b", "c", "d"]}


def test_several_columns_of_names(listed):
    rows = ("red,hat", "blue,")
    assert listed("x,y", *rows, label_column="x,y") == {"train": [["hat", "red"], ["blue"]]}
    found = listed("x,y", *rows, label_column="x,y", label_separator="none")
    assert found == {"train": ["red hat", "blue"]}


def test_measurements_and_row_numbers_are_not_labels(listed):
    with pytest.raises(UsageError, match="--label_column score"):
        listed("score", *(f"0.{number}1" for number in range(30)))
    with pytest.raises(UsageError, match="--label_column n "):
        listed("n", *range(30))


@pytest.mark.parametrize(
    ("heading", "cells", "separator", "several"),
    [
        (
            "labels",
            ("ace of clubs", "ace of hearts", "king of clubs", "king of hearts"),
            "space",
            False,
        ),
        ("label", ("Fig, rust", "Fig, scab", "Pear, rust", "Pear, scab"), ",", False),
        ("finding", ("rust", "scab", "rust scab"), "space", False),
        ("tags", ("red hat", "red cap", "blue hat", "blue cap"), "none", True),
    ],
)
def test_names_that_may_be_compound(listed, capsys, heading, cells, separator, several):
    rows = [f'"{cell}"' for cell in cells]
    assert isinstance(listed(heading, *rows)["train"][-1], list) == several
    chosen = suggested(capsys.readouterr().err, "label_separator")
    assert chosen == {"label_separator": separator}
    assert isinstance(listed(heading, *rows, **chosen)["train"][-1], list) != several
    assert "Warning" not in capsys.readouterr().err


def test_a_row_for_each_label(tmp_path, capsys):
    write_folders(tmp_path, {"im": 2})
    put(tmp_path / "labels.csv", "id,label\n00000,x\n00000,y\n00001,y\n")
    assert names(find(tmp_path)["train"]) == ["x", "y", "y"]
    chosen = suggested(capsys.readouterr().err, "label_separator")
    assert names(find(tmp_path, **chosen)["train"]) == [["x", "y"], ["y"]]


@pytest.mark.parametrize(
    "cell",
    ["IMG_{}", "img_{}.PNG", "IMG_{}.jpg", "IMG_{}.dcm", "C:\\Users\\me\\IMG_{}.png",
     "/content/drive/set{}/IMG_{}.png", "https://example.org/photos/IMG_{}.png"],
)  # fmt: skip
def test_images_are_found_by_name_at_any_depth(tmp_path, cell):
    for number in range(3):
        put(tmp_path / "raw" / f"set{number}" / f"IMG_{number}.png", png(number))
        put(tmp_path / "masks" / f"IMG_{number}.png", png(9))
    rows = [f"{number % 2},{cell.format(number, number)}" for number in range(3)]
    put(tmp_path / "survey.csv", "\n".join(["kind,photo_ref", *rows]))
    assert images(find(tmp_path)["train"]) == [png(0), png(1), png(2)]


def test_ids_that_a_spreadsheet_took_for_numbers(tmp_path):
    write_folders(tmp_path, {"scans": 3}, first_seed=7)
    put(tmp_path / "sheet.csv", ",patient,grade\n0,9,a\n1,7.0,b\n2,8,a\n")
    assert images(find(tmp_path)["train"]) == [png(9), png(7), png(8)]


def test_a_missing_image_is_not_replaced_by_a_namesake(tmp_path):
    for name in ("raw/cat/1.png", "raw/cat/2.png", "raw/dog/3.png", "masks/cat/4.png"):
        put(tmp_path / name, png(0))
    rows = [f"cat/{number}.png,{number % 2}" for number in (1, 2, 1, 2, 3, 4)]
    split = find(put(tmp_path / "a.csv", "\n".join(rows)))["train"]
    assert list(map(bool, images(split))) == [True] * 4 + [False] * 2


@pytest.mark.parametrize("other", ["small/{}.png", "large/{}.tif"])
def test_two_matches_are_an_error_whose_advice_works(tmp_path, other):
    for name in "ab":
        put(tmp_path / "large" / f"{name}.png", png(0))
        put(tmp_path / other.format(name), png(1))
    put(tmp_path / "labels.csv", "id,label\na,x\nb,y\n")
    with pytest.raises(UsageError, match=r"'a' in .* matches both") as error:
        find(tmp_path)
    assert images(find(tmp_path, **suggested(error.value, "image_dir"))["train"]) == [png(0)] * 2


def test_each_split_finds_its_own_numbered_images(tmp_path):
    for seed, split in enumerate(("train", "val")):
        put(tmp_path / "x" / f"{split}-jpg" / "1.png", png(seed))
        put(tmp_path / "annotations" / f"{split}.txt", "1.png 0\n")
    found = find(tmp_path)
    assert (images(found["train"]), images(found["validation"])) == ([png(0)], [png(1)])


def test_splits_in_the_listed_paths(tmp_path):
    write_folders(tmp_path, {"train": 2, "val": 1})
    rows = "train/00000.png,x\ntrain/00001.png,y\nval/00002.png,y\n"
    found = find(put(tmp_path / "all.csv", rows))
    assert counts(found) == {"train": each(1, "x,y"), "validation": {"y": 1}}
    assert list(find(tmp_path / "all.csv", split_column="none")) == ["train"]


def test_a_table_that_contradicts_the_folders(tmp_path, capsys):
    write_folders(tmp_path, {"north": 2, "south": 2})
    rows = "image,label\n00000,x\n00001,y\n00002,x\n00003,y\n"
    table = put(tmp_path / "survey.csv", rows)
    assert counts(find(tmp_path)) == {"train": each(2, "north,south")}
    chosen = suggested(capsys.readouterr().err, "label_file")
    assert counts(find(tmp_path, **chosen)) == {"train": each(2, "x,y")}
    assert counts(find(tmp_path, label_column="label")) == {"train": each(2, "x,y")}
    assert "Warning" not in capsys.readouterr().err
    table.rename(tmp_path / "labels.csv")
    assert counts(find(tmp_path)) == {"train": each(2, "x,y")}
    assert "give --data_format folders" in capsys.readouterr().err


def test_lists_of_paths_alone(tmp_path, capsys):
    write_folders(tmp_path, {"images/pie": 2, "images/soup": 2})
    put(tmp_path / "meta/train.txt", "pie/00000\nsoup/00002\n")
    put(tmp_path / "meta/test.txt", "pie/00001\nsoup/00003\n")
    assert counts(find(tmp_path)) == {"train": each(2, "pie,soup")}
    found = find(tmp_path, **suggested(capsys.readouterr().err, "label_file"))
    assert counts(found) == {"train": each(1, "pie,soup"), "test": each(1, "pie,soup")}


def test_spaces_in_a_space_separated_list(tmp_path):
    for seed, name in enumerate(("a.png", "my b.png")):
        put(tmp_path / name, png(seed))
    split = find(put(tmp_path / "list.txt", "# name label\na.png  sea lion\nmy b.png fox\n"))[
        "train"
    ]
    assert (names(split), images(split)) == (["sea lion", "fox"], [png(0), png(1)])
    assert names(find(put(tmp_path / "list.txt", 'a 1\n"my b" 0\n'))["train"]) == ["1", "0"]


def test_a_workbook_with_a_sheet_for_each_split(tmp_path):
    import openpyxl

    write_folders(tmp_path, {"photos": 3}, first_seed=10)
    book = openpyxl.Workbook()
    book.active.append(["Notes on the survey"])
    for title, rows in {"Train": [(10, 1.0), (11, 0)], "Validation": [(12, 1)]}.items():
        sheet = book.create_sheet(title)
        for row in [("Survey",), (), ("Photo", "Grade"), *rows]:
            sheet.append(row)
    book.save(tmp_path / "survey.xlsx")
    for path in (tmp_path, tmp_path / "survey.xlsx"):
        assert counts(find(path)) == {"train": each(1, "0,1"), "validation": {"1": 1}}
    with pytest.raises(UsageError, match="not an Excel workbook"):
        find(put(tmp_path / "cut.xlsx", (tmp_path / "survey.xlsx").read_bytes()[:900]))


def test_parquet_and_json_tables(tmp_path):
    import pyarrow.parquet

    write_folders(tmp_path, {"train": 2})
    table = pyarrow.table({"file_name": ["00000.png", "00001.png"], "tags": [["a", "b"], ["b"]]})
    pyarrow.parquet.write_table(table, tmp_path / "train" / "metadata.parquet")
    assert names(find(tmp_path)["train"]) == [["a", "b"], ["b"]]
    put(tmp_path / "map.json", json.dumps({"00001.png": "x", "00000.png": "y"}))
    assert names(find(tmp_path, label_file="map.json")["train"]) == ["x", "y"]


def test_the_columns_of_parquet_shards_can_be_chosen(tmp_path):
    import pyarrow.parquet

    table = pyarrow.table({"a": [png(0)], "b": [png(1)], "label": ["fine"], "coarse": ["rough"]})
    pyarrow.parquet.write_table(table, tmp_path / "train.parquet")
    assert names(find(tmp_path)["train"]) == ["fine"]
    split = find(tmp_path, image_column="b", label_column="coarse")["train"]
    assert (names(split), images(split)) == (["rough"], [png(1)])
    with pytest.raises(UsageError, match="--split_column would have no effect on parquet"):
        find(tmp_path, split_column="coarse")


@pytest.mark.parametrize(
    ("encoding", "label"), [("cp1251", "кошка"), ("shift_jis", "ねこと犬、猫")]
)
def test_a_file_that_is_not_utf8_names_the_flag(tmp_path, capsys, encoding, label):
    write_folders(tmp_path, {"im": 1})
    put(tmp_path / "labels.csv", f"file,label\nim/00000.png,{label}\n".encode(encoding))
    try:
        find(tmp_path)
        said = capsys.readouterr().err
    except UsageError as error:
        said = str(error)
    assert "not UTF-8" in said and "--encoding" in said
    assert names(find(tmp_path, encoding=encoding)["train"]) == [label]
    with pytest.raises(UsageError, match="is not utf-8"):
        find(tmp_path, encoding="utf-8")


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        ("TrainImages/a TrainImages/b ValImages/a ValImages/b", "train validation"),
        ("train/a train/b testset/a testset/b", "train test"),
        ("train/images/a train/images/b test/images/a", "train test"),
        ("a/train b/train a/test b/test", "train test"),
        ("a b test/a test/b", "train test"),
        ("train/a train/b test/unknown", "train"),
        ("train/a train/b val/images", "train"),
        ("images/a images/b segmentations/a segmentations/b", "train"),
        ("a b unlabeled", "train"),
    ],
)
def test_folder_shapes(tmp_path, folders, expected):
    found = find(write_folders(tmp_path, dict.fromkeys(folders.split(), 1)))
    assert list(found) == expected.split()
    assert names(found["train"]) == ["a", "b"]


@pytest.mark.parametrize(
    "classes", ["valid,invalid", "control,test", "class_0,class_1", "bus,train"]
)
def test_classes_that_sound_like_something_else(tmp_path, classes, capsys):
    assert counts(find(write_folders(tmp_path, each(1, classes)))) == {"train": each(1, classes)}
    assert "Warning" not in capsys.readouterr().err


def test_a_class_called_test_can_be_kept(tmp_path, capsys):
    write_folders(tmp_path, each(1, "a,b,test"))
    assert counts(find(tmp_path)) == {"train": each(1, "a,b")}
    found = find(tmp_path, **suggested(capsys.readouterr().err, "label_pattern"))
    assert counts(found) == {"train": each(1, "a,b,test")}


def test_folders_named_like_containers_get_a_warning(tmp_path, capsys):
    find(write_folders(tmp_path, each(1, "batch_1,batch_2")))
    assert "not named like classes" in capsys.readouterr().err


@pytest.mark.parametrize(
    "pattern", ["(cat|dog)", r"^(\w+)\.", r"/([a-z]+)\.\d+", r"(?P<label>[a-z]{3})(\.)\d"]
)
def test_a_pattern_may_be_written_for_the_path_or_the_name(tmp_path, pattern):
    for name in ("train/cat.1.png", "train/dog.2.png", "val/dog.3.png", "test/4.png"):
        put(tmp_path / "cats" / name, png(0))
    found = find(tmp_path / "cats", label_pattern=pattern)
    assert counts(found) == {"train": each(1, "cat,dog"), "validation": {"dog": 1}}


def test_validation_data_follows_the_flags_where_they_fit(tmp_path):
    write_folders(tmp_path, {"a/im": 2, "b/im": 1, "c/y": 1})
    put(tmp_path / "a/ann.csv", "f,p,q\n00000,x,m\n00001,y,n\n")
    put(tmp_path / "b/ann.csv", "f,p,q\n00002,y,m\n")
    settings = {"label_file": "ann.csv", "label_column": "p", "image_dir": "im"}
    for other in ("b", "b/ann.csv", "c"):
        found = open_all(tmp_path / "a", validation_data=tmp_path / other, **settings)
        assert names(found.validation) == ["y"]
        assert places(found.validation)[0].startswith(str(tmp_path / other[0]))


def test_the_summary_names_what_was_not_used(tmp_path, capsys):
    write_folders(tmp_path, {"images": 3, "extra": 1})
    put(tmp_path / "labels.csv", "file,label,age\n00000.png,x,1\n00001.png,y,2\n")
    put(tmp_path / "boxes.csv", "left,top\n")
    find(tmp_path)
    assert capsys.readouterr().err.splitlines() == [
        f"Read {tmp_path}/labels.csv: images in `file`, labels in `label`.",
        "Data: 2 train images; 2 classes, single-label.",
        "Classes: x, y.",
        "Not used: the column `age`; the table boxes.csv; the images in extra/; "
        "1 unlisted image in images/.",
    ]


@pytest.mark.parametrize("twin", ["Sea Lion", "sea_lion", "sealion"])
def test_classes_that_differ_in_case_or_spacing(tmp_path, capsys, twin):
    assert len(find(write_folders(tmp_path, {"sea lion": 1, twin: 1}))["train"].class_names) == 2
    assert "differ only in case or spacing" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"label_column": "lable"}, "no column 'lable' for --label_column. Did you mean label"),
        ({"label_column": 0}, "counted from 1, are: 1 file, 2 label"),
        ({"image_column": "label"}, "names are not under"),
        ({"label_file": "gone.csv"}, "--label_file gone.csv does not exist"),
        ({"image_dir": "gone"}, "--image_dir gone does not exist"),
        ({"label_pattern": "(zebra)"}, "matches no image"),
        ({"label_pattern": "(a"}, "must be a regular expression"),
        ({"encoding": "klingon"}, "must be a text encoding"),
        ({"label_column": "label", "data_format": "folders"}, "no effect on class folders"),
    ],
)
def test_a_wrong_flag_is_explained(listed, settings, message):
    with pytest.raises(UsageError, match=message):
        listed("label", "a", "b", **settings)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffsea lion\r\nfox\r\n\r\n",
        "sea lion, fox",
        'id,name\n1,fox\n0,"sea lion"\n',
        "1 sea lion\n2 fox\n",
        '["sea lion", "fox"]',
        '{"fox": 1, "sea lion": 0}',
        '{"1": "fox", "0": "sea lion"}',
    ],
)
def test_class_names_from_a_file(tmp_path, text):
    assert Config(class_names=put(tmp_path / "names", text)).class_names == ("sea lion", "fox")


def test_a_bad_file_of_class_names(tmp_path):
    assert Config(class_names=put(tmp_path / "a", "2 pence\n5 pence")).class_names[0] == "2 pence"
    for text, message in {"fox\nfox": "two or more different", "0 a\n2 b": "without gaps"}.items():
        with pytest.raises(UsageError, match=message):
            Config(class_names=put(tmp_path / "a", text))
    with pytest.raises(UsageError, match=r"Cannot read gone\.txt"):
        Config(class_names="gone.txt")


def write_images(root, paths):
    for number, path in enumerate(paths):
        put(root / path, png(number))


@pytest.mark.parametrize(
    "header, row",
    [("8\nbald male", "{0}.png {1} {2}"), ('"file" "bald" "male"', '"{0}" "{0}.png" {1} {2}')],
)
def test_a_header_with_no_heading_for_the_row_names_is_not_shifted(tmp_path, header, row):
    write_images(tmp_path, [f"images/{n}.png" for n in range(8)])
    rows = [row.format(n, int(n < 2), int(n < 5)) for n in range(8)]
    (tmp_path / "attributes.txt").write_text("\n".join([header, *rows]))
    assert counts(find(tmp_path, label_column="male")) == {"train": {"0": 3, "1": 5}}


@pytest.mark.parametrize("heading", ["patient_id", "place"])
def test_a_column_that_matches_the_folders_does_not_win_in_silence(tmp_path, capsys, heading):
    write_images(tmp_path, paths := [f"P{n // 4}/{n}.png" for n in range(12)])
    rows = [f"{path},{path[:2]},{'ab'[n % 2]}" for n, path in enumerate(paths)]
    (tmp_path / "train.csv").write_text("\n".join([f"file,{heading},diagnosis", *rows]))
    find(tmp_path)
    assert "--label_column" in capsys.readouterr().err
    assert counts(find(tmp_path, label_column="diagnosis")) == {"train": each(6, "a,b")}


@pytest.mark.parametrize(
    "inner, expected",
    [
        (["images", "lung masks"], {"train": each(1, "a,b")}),
        (["train", "test", "ground_truth"], {"train": each(1, "a,b"), "test": each(1, "a,b")}),
        (["gloves", "masks"], {"train": each(2, "a,b")}),
    ],
)
def test_masks_beside_the_images_of_a_class_are_left_out(tmp_path, inner, expected):
    write_images(tmp_path, [f"{top}/{name}/0.png" for top in "ab" for name in inner])
    assert counts(find(tmp_path)) == expected


@pytest.mark.parametrize(
    "folders", [["101/ax", "101/bow", "102/ax", "102/bow"], ["a/ax", "a/ant", "b/bow", "b/bee"]]
)
def test_classes_one_level_down_get_a_pattern_that_works(tmp_path, capsys, folders):
    write_images(tmp_path, [f"{folder}/0.png" for folder in folders])
    find(tmp_path)
    found = find(tmp_path, **suggested(capsys.readouterr().err, "label_pattern"))
    assert set(found["train"].class_names) == {folder.split("/")[1] for folder in folders}


def test_a_list_of_everything_beside_lists_of_splits(tmp_path, capsys):
    write_images(tmp_path, [f"images/{n}.png" for n in range(12)])
    for name, rows in {"labels": range(12), "train_0": range(8), "val_0": range(8, 12)}.items():
        lines = ["file,label", *(f"{n}.png,{'ab'[n % 2]}" for n in rows)]
        (tmp_path / f"{name}.csv").write_text("\n".join(lines))
    find(tmp_path)
    found = find(tmp_path, **suggested(capsys.readouterr().err, "label_file"))
    assert counts(found) == {"train": each(4, "a,b"), "validation": each(2, "a,b")}
    with pytest.raises(UsageError, match="would be in two splits"):
        find(tmp_path, label_file="labels.csv,val_0.csv")


def test_splits_in_the_names_of_listed_files(tmp_path):
    files = [f"{'train' if n < 4 else 'test'}_{n}.png" for n in range(6)]
    write_images(tmp_path, files)
    (tmp_path / "all.txt").write_text("\n".join(f"{f} {'ab'[n % 2]}" for n, f in enumerate(files)))
    assert counts(find(tmp_path)) == {"train": each(2, "a,b"), "test": each(1, "a,b")}


def test_a_short_windows_list_is_not_taken_for_utf16(tmp_path):
    write_images(tmp_path, [f"i/{n}.png" for n in range(10)])
    lines = ["file,label", *(f"i/{n}.png,{['Äpfel', 'Öl'][n % 2]}" for n in range(10)), ""]
    (tmp_path / "labels.csv").write_bytes("\n".join(lines).encode("cp1252"))
    assert counts(find(tmp_path)) == {"train": each(5, "Äpfel,Öl")}
