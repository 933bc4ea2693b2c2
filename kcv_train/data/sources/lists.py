"""A list of image files and their labels: CSV, TSV or JSON Lines."""

import array
import collections
import itertools
import os
import re
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np

from kcv_train.data.sources import folders
from kcv_train.data.sources.data_format import DataFormat
from kcv_train.data.splits.names import SPLIT_NAMES, canonical_split, split_in
from kcv_train.data.splits.stored import LABEL_COLUMNS, MAX_CLASSES, Labels, Part, whole_number
from kcv_train.data.stores.file_store import FileStore
from kcv_train.data.tables import table_files
from kcv_train.errors import UsageError
from kcv_train.utils import fs, log
from kcv_train.utils.string_list import StringList

SUFFIXES = ("csv", "tsv", "jsonl", "ndjson")
_FILE_COLUMNS = (
    "filename", "filepath", "path", "imagepath", "imgpath", "image", "file", "img", "imagefile",
    "imagename", "fname", "imageid", "id", "name",
)  # fmt: skip
_SPLIT_COLUMNS = ("split", "subset", "set")
_PLURAL_COLUMNS = ("labels", "tags", "classes", "categories")
_NO_LABEL = re.compile(r"|n/a|#n/a|nan|null|#(div/0|value|ref|num|null)!|#name\?", re.IGNORECASE)
_NUMBERS = re.compile(r"[0-9]+( +[0-9]+)+")
_THOUSANDS = re.compile(r"[0-9]{1,3}( [0-9]{3})+")
#: Rows tried in each place where the images might be.
_PROBES = 20


def _is_file(cell: str) -> bool:
    return folders.suffix(cell) in folders.IMAGE_SUFFIXES


def _is_heading(name: str) -> bool:
    return name in (*_FILE_COLUMNS, *LABEL_COLUMNS, *_SPLIT_COLUMNS)


def find(folder: str) -> list[tuple[str | None, str]]:
    """Returns the lists that a folder holds under the usual names, each with its split, if any."""

    def named(place: str, stems: Sequence[str]) -> list[str]:
        files = (name for name in fs.entries(place)[1] if folders.suffix(name) in SUFFIXES)
        by_stem = {name.lower().rpartition(".")[0]: name for name in files}
        return [fs.join(place, by_stem[stem]) for stem in stems if stem in by_stem]

    if whole := named(folder, ("labels", "metadata")):
        return [(None, whole[0])]
    stems = [stem + ending for stem in SPLIT_NAMES for ending in ("", "_labels")]
    found = [(split_in(os.path.basename(path)), path) for path in named(folder, stems)]
    for inner in fs.entries(folder)[0] if not found else ():
        if split := SPLIT_NAMES.get(inner.lower()):
            found += [(split, p) for p in named(fs.join(folder, inner), ("labels", "metadata"))[:1]]
    return found


def _heading(table: table_files.Table, wanted: Sequence[str]) -> list[str]:
    return [name for plain in wanted for name in table.columns if table_files.plain(name) == plain]


def _file_column(table: table_files.Table, path: str) -> str:
    known = _heading(table, _FILE_COLUMNS)
    files = (
        name
        for name in (*known, *table.columns)
        if any(map(_is_file, itertools.islice(table.columns[name], 99)))
    )
    if (name := next(itertools.chain(files, known), None)) is None:
        raise _no_column(table, path, "file_name")
    return name


def _no_column(table: table_files.Table, path: str, wanted: str) -> UsageError:
    return table_files.MissingColumn(
        f"{path} has values in the columns {', '.join(table.columns)}. Name one `{wanted}`. If the "
        "images are in class folders and this is not their list, give --data_format folders."
    )


def _separator(cells: set[str], plural: bool) -> str | None:
    """Returns what stands between a row's labels, if rows have several.

    Commas and spaces also occur inside names, as in "tench, Tinca tinca". They separate only where
    most of the pieces recur in other combinations.
    """
    if all(map(_NUMBERS.fullmatch, cells)) and not all(map(_THOUSANDS.fullmatch, cells)):
        return " "
    for separator in ";|, " if plural else ";|,":
        pieces = [{piece.strip() for piece in cell.split(separator)} for cell in cells]
        joined = set().union(*(group for group in pieces if len(group) > 1))
        uses = collections.Counter(itertools.chain.from_iterable(pieces))
        certain = separator in ";|" or (plural and separator == ",")
        if joined and (certain or sum(uses[piece] > 1 for piece in joined) > len(joined) / 2):
            return separator
    return None


def _pieces(texts: set[str], plural: bool) -> dict[str, list[str]]:
    """Returns the labels in each distinct cell."""
    lists = {
        text: text.split(table_files.ITEM)[1:]
        for text in texts
        if text.startswith(table_files.ITEM)
    }
    texts = texts - lists.keys() - {""}
    if all(text[0] + text[-1] == "[]" for text in texts):  # As pandas saves a list.
        item = re.compile(r"'([^']*)'|\"([^\"]*)\"|([^\s,'\"\[\]]+)")
        return lists | {text: ["".join(match) for match in item.findall(text)] for text in texts}
    separator = _separator({text for text in texts if whole_number(text) is None}, plural)
    return lists | {text: text.split(separator) if separator else [text] for text in texts}


def _label_lists(cells: StringList, plural: bool) -> list[tuple[str, ...]]:
    def clean(labels: Iterable[str]) -> list[str]:
        names = (unicodedata.normalize("NFC", " ".join(label.split())) for label in labels)
        return [name for name in names if not _NO_LABEL.fullmatch(name)]

    pieces = {text: clean(labels) for text, labels in _pieces(set(cells), plural).items()}
    widths, distinct = set(map(len, pieces.values())), set().union(*pieces.values())
    if len(widths) == 1 and min(widths) > 1 and set(map(whole_number, distinct)) <= {0, 1}:
        pieces = {  # A flag per class.
            text: [str(place) for place, flag in enumerate(flags) if whole_number(flag)]
            for text, flags in pieces.items()
        }
    parsed = {text: tuple(dict.fromkeys(labels)) for text, labels in pieces.items()}
    return [parsed.get(cell, ()) for cell in cells]


def _row_labels(table: table_files.Table, file_column: str, path: str) -> list[tuple[str, ...]]:
    """Returns each row's labels, from a label column or from a column of 0 and 1 per class."""
    spare = [file_column, *_heading(table, (*_SPLIT_COLUMNS, "id", "index", "text", "caption"))]
    others = [name for name in table.columns if name not in spare]
    if named := _heading(table, LABEL_COLUMNS) or (others if len(others) == 1 else []):
        return _label_lists(table.columns[named[0]], table_files.plain(named[0]) in _PLURAL_COLUMNS)
    flags = {
        "0": False,
        "0.0": False,
        "false": False,
        "": False,
        "1": True,
        "1.0": True,
        "true": True,
    }
    columns = [[flags.get(cell.lower()) for cell in table.columns[name]] for name in others]
    if not columns or any(None in column for column in columns):
        raise _no_column(table, path, "label")
    return [tuple(itertools.compress(others, row)) for row in zip(*columns, strict=True)]


def _loosely(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().rstrip(".")


def _labels(rows: list[tuple[str, ...]], multi_label: bool, path: str) -> Labels:
    counts = np.fromiter(map(len, rows), np.int32) if multi_label else None
    names = sorted(set(itertools.chain.from_iterable(rows)))
    numbers = [number for name in names if (number := whole_number(name)) is not None]
    # Negative or scattered numbers, such as years and product codes, are names.
    plausible = range(min(MAX_CLASSES, 1001 + 10 * len(numbers)))
    if len(numbers) == len(names) and all(number in plausible for number in numbers):
        number_of = dict(zip(names, numbers, strict=True))
        return Labels(np.fromiter((number_of[n] for row in rows for n in row), np.int64), counts)
    if len(names) / 2 < len(numbers) < len(names):
        odd = next(name for name in names if whole_number(name) is None)
        log.warn(f"Most labels in {path} are whole numbers, but {odd!r} is not. It is a class too.")
    spellings: dict[str, str] = {}
    for name in names:
        if (other := spellings.setdefault(_loosely(name), name)) != name:
            log.warn(f"{path} has both {other!r} and {name!r}. They count as two classes.")
    code = {name: position for position, name in enumerate(names)}
    return Labels.named((code[name] for row in rows for name in row), names, counts)


def _locate(files: StringList, rows: Sequence[int], path: str, split: str) -> FileStore:
    """Finds the images: beside the list or in a usual subfolder, with any missing extension."""
    folder = os.path.dirname(path) or "."
    usual = ("images", os.path.basename(path).rpartition(".")[0].lower(), split, f"{split}_images")
    inner = [name for name in fs.entries(folder)[0] if canonical_split(name).lower() in usual]
    roots = [folder, *(fs.join(folder, name) for name in inner), "."]
    probes = [files[row] for row in rows[:: -(-len(rows) // _PROBES)]]
    for root, ending in itertools.product(roots, ("", ".jpg", ".png", ".jpeg", ".JPEG", ".JPG")):
        if any(_is_there(root, _on_disk(root, name + ending)) for name in probes):
            return FileStore(root, (_on_disk(root, files[row] + ending) for row in rows))
    raise UsageError(
        f"The images that {path} names are not there: {_path(folder, probes[0])} is the first. "
        "Write each path relative to the list's folder."
    )


def _path(root: str, name: str) -> str:
    if "://" not in name:
        return os.path.join(root, name)
    fs.require_reachable(name, "data")
    return name


def _is_there(root: str, name: str) -> bool:
    return fs.exists(_path(root, name)) and not fs.is_dir(_path(root, name))


def _on_disk(root: str, name: str) -> str:
    """Returns a name as the disk spells it: Windows's backslashes and macOS's accents differ."""
    name = name.replace("\\", "/").removeprefix("./")
    if name.isascii():
        return name
    forms = (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
    return next((form for form in forms if fs.exists(_path(root, form))), name)


def _leave_out(lines: list[int], path: str, lack: str) -> None:
    if lines:
        shown = ", ".join(map(str, lines[:5])) + (", ..." if len(lines) > 5 else "")
        log.warn(f"{path}: rows with {lack} are left out ({len(lines):,} in all: line {shown}).")


def _table(path: str) -> table_files.Table:
    text = fs.read_text(path)
    if not text or text.isspace():
        return table_files.Table({}, ())
    if folders.suffix(path) in ("jsonl", "ndjson", "json") or text.lstrip().startswith("{"):
        return table_files.json_lines(text, path)
    return table_files.delimited(text, path, _is_heading, _is_file)


def _image_rows(path: str) -> tuple[table_files.Table, str]:
    """Returns the rows that name an image, and the heading of the column that does."""
    table = _table(path)
    if not table.lines:
        raise UsageError(f"{path} is empty: it lists no images.")
    heading = _file_column(table, path)
    files = table.columns[heading]
    # Where the others name image files, a row that does not is a note or a total.
    typed, folder = sum(map(_is_file, files)) > len(files) / 2, os.path.dirname(path)
    real = bytes(_is_file(f) or (_is_there(folder, f) if typed else bool(f)) for f in files)
    if all(real):
        return table, heading
    _leave_out([n for n, ok in zip(table.lines, real, strict=True) if not ok], path, "no image")
    columns = table.columns
    for name in columns:
        columns[name] = StringList(itertools.compress(columns[name], real))
    return table_files.Table(
        columns, array.array("I", itertools.compress(table.lines, real))
    ), heading


def _repeats(files: StringList) -> int:
    hashes = np.fromiter(map(hash, files), np.int64, len(files))
    hashes.sort()
    return int(np.count_nonzero(hashes[1:] == hashes[:-1]))


def _grouped(path: str, split: str) -> tuple[StringList, dict[str, tuple[Sequence[int], Labels]]]:
    """Returns the column of files, and the rows and labels of each split."""
    table, heading = _image_rows(path)
    files, labels = table.columns[heading], _row_labels(table, heading, path)
    multi_label = any(len(row) > 1 for row in labels)
    splits = next((table.columns[name] for name in _heading(table, _SPLIT_COLUMNS)), None)
    names = {cell: canonical_split(table_files.plain(cell)) or split for cell in set(splits or ())}
    groups: dict[str, array.array[int]] = collections.defaultdict(lambda: array.array("I"))
    unlabelled = []
    for row, line in enumerate(table.lines):
        if labels[row] or multi_label:
            groups[names[splits[row]] if splits else split].append(row)
        else:
            unlabelled.append(line)
    del table, splits
    _leave_out(unlabelled, path, "no label")
    if multi_label:
        log.info(f"{path} gives some images several labels, so the data is multi-label.")
    elif repeats := _repeats(files):
        log.warn(f"{path} names a file again in {repeats:,} rows; each counts as an example.")
    return files, {
        name: (rows, _labels([labels[row] for row in rows], multi_label, path))
        for name, rows in groups.items()
        if any(labels[row] for row in rows)
    }


def _read_list(path: str, split: str) -> dict[str, Part]:
    """Reads one list. Its rows belong to `split`, unless a column says otherwise."""
    files, groups = _grouped(path, split)
    return {
        name: _locate(files, rows, path, name).part(labels)
        for name, (rows, labels) in groups.items()
    }


def read(path: str) -> dict[str, Part]:
    lists = find(path) if fs.is_dir(path) else [(split_in(os.path.basename(path)), path)]
    parts: dict[str, Part] = {}
    for split, file in lists:
        try:
            found = _read_list(file, split or "train")
        except table_files.MissingColumn:
            if split != "test" or not parts:
                raise
            log.info(f"{file} has no labels, so it is left out.")  # As in competitions.
            continue
        if twice := parts.keys() & found.keys():
            raise UsageError(f"{file} is a second list of the {min(twice)} split. Give one list.")
        parts |= found
    return parts


FORMAT = DataFormat(read)
