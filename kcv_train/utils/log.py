"""Messages for the user. They go to standard error; standard output is kept for results."""

import contextlib
import shutil
import sys

from kcv_train.utils.text import printable


def info(message: str) -> None:
    # Messages quote file and class names, which must not be able to drive the terminal.
    _write(printable(message, keep="\t\n") + "\n")


def warn(message: str) -> None:
    info(f"Warning: {message}")


def _write(text: str) -> None:
    # A closed pipe or terminal must not cost the run: Ctrl-C also ends the `tee` after it.
    with contextlib.suppress(OSError):
        print(text, end="", file=sys.stderr, flush=True)


class StatusLine:
    """A line of progress. In a terminal or notebook it is `live`: each replaces the one before."""

    def __init__(self, rewrite: bool = True) -> None:
        in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
        self.live = rewrite and (sys.stderr.isatty() or in_notebook)
        self._width = 0

    def show(self, line: str) -> None:
        if not self.live:
            info(line)
            return
        if sys.stderr.isatty():
            line = line[: shutil.get_terminal_size().columns - 1]
        _write("\r" + line.ljust(self._width))
        self._width = len(line)

    def clear(self) -> None:
        if self._width:
            _write("\r" + " " * self._width + "\r")
            self._width = 0
