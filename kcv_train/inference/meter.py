"""The progress of `evaluate` and `predict`."""

import time

from kcv_train.utils import log


class Meter:
    """Rewrites its line in a terminal or notebook; elsewhere prints it every ten seconds."""

    def __init__(self, total: int, shown: bool = True) -> None:
        self._total, self._shown, self._line = total, shown, log.StatusLine()
        self._began = self._shown_at = time.monotonic()

    def show(self, done: int) -> None:
        now = time.monotonic()
        if not self._shown or now - self._shown_at < (0.3 if self._line.live else 10):
            return
        self._shown_at, speed = now, done / (now - self._began)
        minutes, seconds = divmod(round((self._total - done) / speed), 60)
        self._line.show(
            f"{done:,}/{self._total:,} images  {speed:.1f} images/s  {minutes}:{seconds:02} left"
        )

    def clear(self) -> None:
        self._line.clear()
