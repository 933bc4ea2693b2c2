"""How numbers and names are worded, and what reaches the terminal."""

from kcv_train.utils.text import duration, plural, some


def test_counts_lists_and_times():
    assert [plural(1, "class"), plural(2000, "class")] == ["1 class", "2,000 classes"]
    assert [some("abc", 3), some("abcde", 3)] == ["a, b, c", "a, b, c and 2 more"]
    times = (4.2, 45, 200, 720, 12600, 181440)
    assert "|".join(map(duration, times)) == "4 s|45 s|3 min|12 min|3.5 h|2.1 days"
    assert [duration(each, measured=True) for each in times[:3]] == ["4.2 s", "45 s", "3.3 min"]
