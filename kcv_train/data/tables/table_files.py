"""Reads CSV, TSV and JSON Lines into columns, as spreadsheets and people save them."""

import array
import csv
import dataclasses
import itertools
import json
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from kcv_train.errors import UsageError
from kcv_train.utils.string_list import StringList

#: How far down the header may be.
_TOP_ROWS = 50
#: Starts a cell that was a JSON list, and each item in it.
ITEM = "\0"
_Test = Callable[[str], bool]


class MissingColumn(UsageError):
    """A table lacks the column of files or of labels."""


@dataclasses.dataclass(frozen=True)
class Table:
    """Columns under their headings, and the line of the file on which each row ends."""

    columns: dict[str, StringList]
    lines: Sequence[int]


def plain(heading: str) -> str:
    """Returns a heading without case, spaces or punctuation: `File name` becomes `filename`."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", heading).lower())


def _rows(text: str, delimiter: str, path: str | None) -> Iterator[tuple[int, list[str]]]:
    """Yields the rows that are not blank. Without a `path` to blame, a fault just ends them."""
    source = (line[0] for line in re.finditer(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+", text))
    reader = csv.reader(source, delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            cells = [cell.strip().strip("\ufeff\u200b\0") for cell in cells]
            if any(cells):
                yield reader.line_num, cells
    except csv.Error as error:
        if path:
            raise UsageError(
                f"{path}, line {reader.line_num}: {error}. Look for a quote that is not closed."
            ) from None


class _Layout(NamedTuple):
    """One way to read a table. The first three fields rank it against the others."""

    known_headings: int
    has_files: bool
    width: int
    delimiter: str
    rows_above: int
    has_header: bool


def _layout(text: str, delimiter: str, is_heading: _Test, is_file: _Test) -> _Layout | None:
    """Finds the header: the row above the first file's that has the most familiar headings."""
    rows = [row for _, row in itertools.islice(_rows(text[: 2**20], delimiter, None), _TOP_ROWS)]
    widths = [sum(map(bool, row)) for row in rows]
    wide = [number for number, width in enumerate(widths) if width > 1]
    first = next((number for number in wide if any(map(is_file, rows[number]))), None)
    above = wide if first is None else wide[: wide.index(first)][::-1]
    if not above:
        return None if first is None else _Layout(0, True, widths[first], delimiter, first, False)
    known = {number: sum(is_heading(plain(cell)) for cell in rows[number]) for number in above}
    top = max(above, key=known.__getitem__)
    return _Layout(known[top], first is not None, widths[top], delimiter, top, True)


def delimited(text: str, path: str, is_heading: _Test, is_file: _Test) -> Table:
    """Reads a table. Without a header, its columns are named by their numbers."""
    layouts = [found for each in ",;\t|" if (found := _layout(text, each, is_heading, is_file))]
    if not layouts:
        raise MissingColumn(
            f"{path} has no two columns. A list needs a file name and a label on each row, with a "
            "comma, semicolon or tab between them."
        )
    *_, delimiter, top, has_header = max(layouts, key=lambda layout: layout[:3])
    rows = itertools.islice(_rows(text, delimiter, path), top, None)
    first = next(rows)
    header = first[1] if has_header else [f"column {n + 1}" for n in range(len(first[1]))]
    columns, lines = [StringList() for _ in header], array.array("I")
    for line, cells in rows if has_header else itertools.chain([first], rows):
        if cells == header or (cells[0].startswith("#") and not any(map(is_file, cells))):
            continue
        if any(cells[len(header) :]):
            raise UsageError(
                f"{path}, line {line} has {len(cells)} cells, but the table has {len(header)} "
                f"columns. Put quotes around a cell that holds {delimiter!r}."
            )
        if any(_holds_rows(cell, delimiter, is_file) for cell in cells if "\n" in cell):
            raise UsageError(f"{path}, above line {line}, has a quote that is not closed.")
        lines.append(line)
        for column, cell in zip(columns, itertools.chain(cells, itertools.repeat(""))):  # noqa: B905
            column.append(cell)
    named = [(name, column) for name, column in zip(header, columns, strict=True) if name]
    _check_distinct([name for name, _ in named], path, is_heading)
    return Table({name: column for name, column in named if any(column) or not lines}, lines)


def _holds_rows(cell: str, delimiter: str, is_file: _Test) -> bool:
    """Tells a cell that has swallowed the rows below it from a note of several lines."""
    return any(is_file(piece.strip()) for piece in cell.replace("\n", delimiter).split(delimiter))


def _check_distinct(headings: Sequence[str], path: str, matters: _Test) -> None:
    names = [plain(heading) for heading in headings]
    if twice := [name for name in names if matters(name) and names.count(name) > 1]:
        raise UsageError(f"{path} has two columns named `{twice[0]}`. Rename one.")


def _json_cell(value: Any) -> str:
    if isinstance(value, list):
        return ITEM + ITEM.join(map(str, value))
    return "" if value is None else str(value).strip()


def json_lines(text: str, path: str) -> Table:
    """Reads JSON objects: one on each line or over several, or all in one array."""
    decoder, gap = json.JSONDecoder(), re.compile(r"[\s,\ufeff\x1a]*")
    columns: dict[str, StringList] = {}
    lines, position, line = array.array("I"), 0, 1
    while (start := gap.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            line += text.count("\n", position, start)
            cause = getattr(error, "msg", "too deep or too long")
            raise UsageError(f"{path}, line {line} is not valid JSON: {cause}.") from None
        line, position = line + text.count("\n", position, end), end
        for row in value if isinstance(value, list) else [value]:
            if not isinstance(row, dict):
                raise UsageError(f'{path}, line {line} is not like {{"file": ..., "label": ...}}.')
            for key in row.keys() - columns.keys():
                columns[key] = StringList([""] * len(lines))
            for key, column in columns.items():
                column.append(_json_cell(row.get(key)))
            lines.append(line)
    return Table(dict(sorted(columns.items())), lines)
