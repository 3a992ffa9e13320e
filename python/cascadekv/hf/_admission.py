"""Decides when a waiting row may start. It knows no tensor and no model.

A row starts once there are pages for the longest completion that it may reach, so no running row ever has to
give way. The count ignores what earlier calls left in the cache, so a call's batches never depend on that.
"""

from collections import Counter, deque

import numpy as np
from numpy.typing import NDArray

from ._layout import PAGE_SIZE

#: Partly filled pages for each prompt. While it is prefilled, a trie has up to two nodes for each.
_LOOSE_PAGES = 2
#: A prefill holds up the running rows, so new prompts wait until this part of the batch is free.
_FREE_TO_PREFILL = 1 / 8


class Admission:
    """The queue of one call: `n` rows for each prompt, in order.

    Args:
        max_pages, windows: For each group of layers. Every count of pages has an entry for each.
        may_recompute: Whether a new prompt may have to compute pages again that running rows hold. It then
            has its own until it is prefilled.
    """

    def __init__(
        self,
        prompts: list[NDArray[np.int32]],
        limits: list[int],
        n: int,
        max_rows: int,
        max_pages: list[int],
        windows: list[int | None],
        may_recompute: bool,
    ) -> None:
        self._max_rows = max_rows
        self._free_pages = np.array(max_pages)
        self._may_recompute = may_recompute
        self._waiting = deque((prompt, sample) for prompt in range(len(prompts)) for sample in range(n))
        self._unfinished = [n] * len(prompts)
        # A row runs its prompt's last token itself, and never the last token that it draws.
        numbers: dict[tuple[int, bytes], int] = {}
        self._shared_pages = [_page_numbers(prompt[:-1], numbers) for prompt in prompts]
        self._own_pages = own_pages(prompts, limits, windows)
        self._holders = Counter[int]()

    def __len__(self) -> int:
        return len(self._waiting)

    def admit(self, running: int) -> list[tuple[int, int]]:
        """The `(prompt, sample)` of each row that joins a batch of `running` rows."""
        admitted: list[tuple[int, int]] = []
        room = self._max_rows - running
        computed: set[int] = set()
        recomputed = 0
        while self._waiting and len(admitted) < room:
            prompt, sample = self._waiting[0]
            pages = self._own_pages[prompt]
            if sample == 0:
                if room < min(len(self._waiting), _FREE_TO_PREFILL * self._max_rows):
                    break
                shared = self._shared_pages[prompt]
                pages = pages + _LOOSE_PAGES + sum(self._holders[page] == 0 for page in shared)
                if self._may_recompute:
                    recomputed += sum(self._holders[page] > 0 and page not in computed for page in shared)
                    computed.update(shared)
            if (pages + recomputed > self._free_pages).any():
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


def prompt_pages(prompts: list[NDArray[np.int32]]) -> NDArray[np.int64]:
    """`[prompts, 1]`: what the rows of each prompt have in common, in any group."""
    return np.array([[(len(prompt) - 1) // PAGE_SIZE + _LOOSE_PAGES] for prompt in prompts])


def own_pages(
    prompts: list[NDArray[np.int32]], limits: list[int], windows: list[int | None]
) -> NDArray[np.int64]:
    """`[prompts, groups]`: the most that one row holds beside those."""
    tokens = (np.array(list(map(len, prompts))) - 1) % PAGE_SIZE + limits
    # A window may start and end inside a page.
    reaches = [tokens if window is None else np.minimum(tokens, window + PAGE_SIZE) for window in windows]
    return np.array([-(-reach // PAGE_SIZE) for reach in reaches]).T


def _page_numbers(tokens: NDArray[np.int32], numbers: dict[tuple[int, bytes], int]) -> list[int]:
    """Numbers the whole pages. Two get the same number if all tokens up to their end are the same."""
    data, size = tokens.tobytes(), PAGE_SIZE * tokens.itemsize
    pages = [-1]
    for end in range(size, len(data) + 1, size):
        pages.append(numbers.setdefault((pages[-1], data[end - size : end]), len(numbers)))
    return pages[1:]
