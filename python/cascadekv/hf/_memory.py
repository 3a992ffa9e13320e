"""What a sampler keeps of the rows that it has computed, for later rows that begin alike.

The caches index whole pages. That is enough where a row can go on from any token. But a recurrent state holds
only at the length at which it was taken, and an image is computed whole. Those lengths get a checkpoint: the
state, and the last page, filled up so that the caches index it too.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._images import image_around
from ._layout import PAGE_SIZE
from ._states import State
from ._store import Row, Store

#: Fills up the tokens of a checkpoint's last page. It is neither a token nor the key of an image.
_FILLER = np.iinfo(np.int32).min


class Memory:
    def __init__(self, store: Store, max_states: int) -> None:
        self._store = store
        self._max_states = max_states
        #: By their tokens, each with the round in which it was last used.
        self._states: dict[bytes, tuple[int, State]] = {}
        self._round = 0

    def start_round(self) -> None:
        self._round += 1

    def recall(self, tokens: NDArray[Any]) -> tuple[Row, int]:
        """A row with the longest prefix that can be continued, and how many tokens had their pages."""
        store, tokens = self._store, tokens.astype(np.int32)
        row = store.create(tokens)
        paged = store.length(row)
        start, end = image_around(tokens, paged)
        if not store.layout.states:
            if start < end and (whole := self._at_checkpoint(tokens[:end])):
                return whole, end
            store.truncate(row, start)
            return row, start
        data = tokens.tobytes()
        for key in sorted(filter(data.startswith, self._states), key=len, reverse=True):
            if found := self._at_checkpoint(tokens[: len(key) // tokens.itemsize]):
                found.state = self._states[key][1]
                self._states[key] = self._round, found.state
                return found, start
        return store.create(), start

    def checkpoint(self, row: Row, tokens: NDArray[Any]) -> None:
        """`tokens` are all of the row's. It takes one more page for a moment."""
        store, filled = self._store, _filled(tokens)
        if store.is_fitting_scales:
            return
        (twin,) = store.fork(row, 1)
        for step in store.extend([twin], [len(filled) - len(tokens)]):
            step.hand_over()  # Nothing reads these slots.
        store.remember(twin, filled)
        store.free(twin)
        if store.layout.states:
            assert not isinstance(row.state, int)
            self._states[filled[: len(tokens)].tobytes()] = self._round, row.state
            if len(self._states) > self._max_states:
                # Of those that are as old, the longest goes, which the fewest rows begin with.
                del self._states[min(self._states, key=lambda key: (self._states[key][0], -len(key)))]

    def forget(self) -> None:
        self._states.clear()
        self._store.forget()

    def _at_checkpoint(self, tokens: NDArray[np.int32]) -> Row | None:
        row = self._store.create(_filled(tokens))
        if self._store.length(row) < len(tokens):
            return None
        self._store.truncate(row, len(tokens))
        return row


def _filled(tokens: NDArray[Any]) -> NDArray[np.int32]:
    return np.pad(tokens.astype(np.int32), (0, -len(tokens) % PAGE_SIZE), constant_values=_FILLER)
