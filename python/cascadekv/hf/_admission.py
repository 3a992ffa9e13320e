"""Decides when a waiting row may start. It knows no tensor and no model.

A row starts once there are pages for the longest completion that it may reach, so no running row ever has to
give way. The count ignores what earlier calls left in the cache, so a call's batches never depend on that.
"""

from collections import Counter, deque

import numpy as np
from numpy.typing import NDArray

from ._runner import PAGE_SIZE

#: Partly filled pages for each prompt. While it is prefilled, a trie has up to two nodes for each.
_LOOSE_PAGES = 2
#: A prefill holds up the running rows, so new prompts wait until this part of the batch is free.
_FREE_TO_PREFILL = 1 / 8


class Admission:
    """The queue of one call: `n` rows for each prompt, in order."""

    def __init__(
        self, prompts: list[NDArray[np.int32]], limits: list[int], n: int, max_rows: int, max_pages: int
    ) -> None:
        self._max_rows = max_rows
        self._free_pages = max_pages
        self._waiting = deque((prompt, sample) for prompt in range(len(prompts)) for sample in range(n))
        self._unfinished = [n] * len(prompts)
        # A row runs its prompt's last token itself, and never the last token that it draws.
        numbers: dict[tuple[int, bytes], int] = {}
        self._shared_pages = [_page_numbers(prompt[:-1], numbers) for prompt in prompts]
        self._own_pages = [
            -(-((len(prompt) - 1) % PAGE_SIZE + limit) // PAGE_SIZE)
            for prompt, limit in zip(prompts, limits, strict=True)
        ]
        self._holders = Counter[int]()

    def __len__(self) -> int:
        return len(self._waiting)

    def pages_alone(self, prompt: int) -> int:
        """What one row of the prompt needs in an empty cache."""
        return len(self._shared_pages[prompt]) + _LOOSE_PAGES + self._own_pages[prompt]

    def admit(self, running: int) -> list[tuple[int, int]]:
        """The `(prompt, sample)` of each row that joins a batch of `running` rows."""
        admitted: list[tuple[int, int]] = []
        room = self._max_rows - running
        while self._waiting and len(admitted) < room:
            prompt, sample = self._waiting[0]
            pages = self._own_pages[prompt]
            if sample == 0:
                if room < min(len(self._waiting), _FREE_TO_PREFILL * self._max_rows):
                    break
                pages += _LOOSE_PAGES + sum(self._holders[page] == 0 for page in self._shared_pages[prompt])
            if pages > self._free_pages:
                break
            self._free_pages -= pages
            if sample == 0:
                self._holders.update(self._shared_pages[prompt])
            admitted.append(self._waiting.popleft())
        return admitted

    def finish(self, prompt: int) -> None:
        """Takes back the pages of one of its rows."""
        self._free_pages += self._own_pages[prompt]
        self._unfinished[prompt] -= 1
        if self._unfinished[prompt] == 0:
            pages = self._shared_pages[prompt]
            self._holders.subtract(pages)
            self._free_pages += _LOOSE_PAGES + sum(self._holders[page] == 0 for page in pages)


def _page_numbers(tokens: NDArray[np.int32], numbers: dict[tuple[int, bytes], int]) -> list[int]:
    """Numbers the whole pages. Two get the same number if all tokens up to their end are the same."""
    data, size = tokens.tobytes(), PAGE_SIZE * tokens.itemsize
    pages = [-1]
    for end in range(size, len(data) + 1, size):
        pages.append(numbers.setdefault((pages[-1], data[end - size : end]), len(numbers)))
    return pages[1:]
