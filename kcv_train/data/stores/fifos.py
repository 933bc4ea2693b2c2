"""A channel in SageMaker's Pipe mode: the FIFOs `PATH_0`, `PATH_1`, ..., one for each pass."""

import io
import os
import pathlib
import select
import threading
import time
from typing import Any

from kcv_train.errors import RunError

#: How long to wait for the next FIFO to appear, or for more bytes in one.
WAIT_SECONDS = 600.0
#: A reader that has been idle for this long releases the channel to a waiting reader.
IDLE_SECONDS = 2.0
_POLL_SECONDS = 0.02
_channels: dict[str, "Channel"] = {}


class TakenOver(Exception):
    """Another reader needed the channel, so this one's FIFO was closed."""


class _Fifo(io.RawIOBase):
    def __init__(self, path: str) -> None:
        self._path, self._lock = path, threading.RLock()
        self._descriptor: int | None = None
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # Else it waits for a writer.
        self._ready = select.poll()
        self._ready.register(self._descriptor, select.POLLIN)
        self._used_at = time.monotonic()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with self._lock:
            if self._descriptor is None:
                raise TakenOver
            if not self._ready.poll(WAIT_SECONDS * 1000):
                raise RunError(
                    f"Nothing came through {self._path} for {WAIT_SECONDS:g} seconds. "
                    "Check the channel's S3 data, or use File or FastFile mode."
                )
            count = os.readv(self._descriptor, [buffer])
            self._used_at = time.monotonic()
            return count

    def release_if_idle(self) -> bool:
        """Closes the FIFO unless it is being read. Tells whether it is free."""
        with self._lock:
            if time.monotonic() - self._used_at >= IDLE_SECONDS:
                self._release()
            return self._descriptor is None

    def _release(self) -> None:
        with self._lock:
            if self._descriptor is not None:
                os.close(self._descriptor)
                self._descriptor = None

    def close(self) -> None:
        self._release()
        super().close()


class Channel:
    """Hands out the FIFOs in order. The next one appears only when the one before is closed."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._opened = 0
        self._current: _Fifo | None = None
        self._opening = threading.Lock()

    def wait(self) -> str:
        """Returns the next FIFO's path, once it is there."""
        fifo, deadline = f"{self.path}_{self._opened}", time.monotonic() + WAIT_SECONDS
        while not pathlib.Path(fifo).is_fifo():
            if time.monotonic() > deadline:
                raise RunError(
                    f"The pipe {fifo} did not appear within {WAIT_SECONDS:g} seconds. "
                    "Check the channel's input mode and S3 data, or use File or FastFile mode."
                )
            time.sleep(_POLL_SECONDS)
        return fifo

    def open(self) -> io.BufferedReader:
        """Starts a pass. Reading it raises `TakenOver` if it was left idle while another waited."""
        with self._opening:
            while self._current and not self._current.release_if_idle():
                time.sleep(_POLL_SECONDS)
            self._current = _Fifo(self.wait())
            self._opened += 1
            return io.BufferedReader(self._current, 2**16)


def channel(path: str) -> Channel:
    """Returns this process's one `Channel` for a path, which knows the passes already used."""
    path = os.path.abspath(path)
    return _channels.setdefault(path, Channel(path))


def is_channel(path: str) -> bool:
    path = os.path.abspath(path)
    return path in _channels or pathlib.Path(f"{path}_0").is_fifo()
