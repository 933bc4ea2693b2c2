"""Writes a run's files in order, without making training wait for an upload."""

import queue
import threading
from collections.abc import Callable

from kcv_train.utils import fs


class Writer:
    """Carries out a run's writes in the order given; in the background if any is an upload.

    Order matters: a checkpoint must not exist before the files that it counts as written. So after
    one write fails no later one is tried, and the next call raises the error.
    """

    _MAX_QUEUED = 8  # Bounds the memory held when uploads are slower than training.

    def __init__(self, background: bool) -> None:
        self._background = background
        self._jobs: queue.Queue[Callable[[], None] | None] = queue.Queue(self._MAX_QUEUED)
        self._error: Exception | None = None
        if background:
            threading.Thread(target=self._work, name="kcv_train uploads", daemon=True).start()

    def write(self, path: str, data: bytes) -> None:
        self.do(lambda: fs.write(path, data))

    def do(self, job: Callable[[], None]) -> None:
        if self._error:
            raise self._error
        if self._background:
            self._jobs.put(job)
        else:
            job()

    def wait(self) -> None:
        self._jobs.join()
        if self._error:
            raise self._error

    def close(self) -> None:
        """Waits for the queued writes, also when the run has failed."""
        if self._background:
            self._jobs.put(None)
            self._jobs.join()

    def _work(self) -> None:
        while (job := self._jobs.get()) is not None:
            try:
                if not self._error:
                    job()
            except Exception as error:
                self._error = error
            self._jobs.task_done()
        self._jobs.task_done()
