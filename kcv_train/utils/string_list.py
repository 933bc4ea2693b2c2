"""A list of strings that stays small: each costs 4 bytes beyond its text, not 57."""

import array
import itertools
from collections.abc import Iterable, Iterator


class StringList:
    """Strings kept end to end as UTF-8."""

    def __init__(self, texts: Iterable[str] = ()) -> None:
        self._data, self._bounds = bytearray(), array.array("I", [0])
        for text in texts:
            self.append(text)

    def append(self, text: str) -> None:
        self._data += text.encode(errors="surrogatepass")
        try:
            self._bounds.append(len(self._data))
        except OverflowError:  # Beyond 4 GiB.
            self._bounds = array.array("q", itertools.chain(self._bounds, [len(self._data)]))

    def _between(self, start: int, end: int) -> str:
        return self._data[start:end].decode(errors="surrogatepass")

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, position: int) -> str:
        return self._between(self._bounds[position], self._bounds[position + 1])

    def __iter__(self) -> Iterator[str]:
        return itertools.starmap(self._between, itertools.pairwise(self._bounds))
