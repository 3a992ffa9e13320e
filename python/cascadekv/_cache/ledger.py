"""Which pages are free, and how many sequences hold each of the others."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

#: Distinct page ids. Such an array is never changed in place, so forks and steps share it.
Pages: TypeAlias = NDArray[np.int32]


class Ledger:
    def __init__(self) -> None:
        self.holders: NDArray[np.int64] = np.zeros(0, np.int64)
        self._free: list[int] = []  # Taken from the end, so that a long prompt gets ascending ids.

    @property
    def capacity(self) -> int:
        return len(self.holders)

    @property
    def used(self) -> int:
        return self.capacity - len(self._free)

    def grow(self, capacity: int) -> None:
        holders = np.pad(self.holders, (0, capacity - self.capacity))
        self._free[:0] = range(capacity - 1, self.capacity - 1, -1)
        self.holders = holders

    def peek(self, count: int) -> Pages:
        """The pages that `take(count)` would hand out."""
        return np.array(self._free[len(self._free) - count :][::-1], np.int32)

    def take(self, count: int) -> None:
        self.holders[self.peek(count)] = 1
        del self._free[len(self._free) - count :]

    def share(self, pages: Pages, holders: int) -> None:
        self.holders[pages] += holders

    def release(self, pages: Pages) -> None:
        self.holders[pages] -= 1
        self._free.extend(pages[self.holders[pages] == 0][::-1].tolist())
