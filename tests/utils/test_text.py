"""How numbers and names are worded, and what reaches the terminal."""

import sys

from kcv_train.utils import log
from kcv_train.utils.text import duration, plural, some


def test_counts_lists_and_times():
    assert [plural(1, "class"), plural(2000, "class")] == ["1 class", "2,000 classes"]
    assert [some("abc", 3), some("abcde", 3)] == ["a, b, c", "a, b, c and 2 more"]
    times = (4.2, 45, 200, 720, 12600, 181440)
    assert "|".join(map(duration, times)) == "4 s|45 s|3 min|12 min|3.5 h|2.1 days"
    assert [duration(each, measured=True) for each in times[:3]] == ["4.2 s", "45 s", "3.3 min"]


def test_a_name_cannot_overwrite_or_reverse_a_message(capsys):
    log.warn("Cannot read a\rb\u202ec\x1b[2J.\n  Next line.")
    assert capsys.readouterr().err == "Warning: Cannot read a\\rb\\u202ec\\x1b[2J.\n  Next line.\n"


def test_a_live_line_covers_the_one_before(capsys, monkeypatch):
    monkeypatch.setattr(type(sys.stderr), "__module__", "ipykernel.iostream")
    line = log.StatusLine()
    line.show("long")
    line.show("ok")
    line.clear()
    assert capsys.readouterr().err == "\rlong\rok  \r  \r"
