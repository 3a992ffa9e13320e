"""Decode steps that replay CUDA graphs, in a few batch sizes.

A size's first step runs eagerly, which makes its plans and loads its kernels. The second is captured. From
then on a step only updates the plans, uploads its inputs and replays.
"""

import contextlib
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from cascadekv import Capacity, PageTable

from . import _capture
from ._model import Model
from ._paged import PagedPass, handed_over
from ._python_state import PythonState, WatchedState, foreign_code, warn_once
from ._states import BatchState, State
from ._store import Pool, Row, Store
from ._transfers import after_page_copies, upload

#: Batch sizes are the powers of two between these two, and then the multiples of the second.
_SMALLEST_SIZE, _SIZE_STEP = 8, 64
#: A model that changes in this many steps in a row would never be replayed.
_MOST_CHANGES = 3
#: A capture takes about as long as a smaller size saves in this many steps.
_STEPS_TO_REPAY = 32
#: The pages that each row may add before the plans have to be made again, beyond doubling its length.
_SPARE_PAGES = 4096


class Graphs:
    """The captured steps of one model on one store. The model must not change between calls of `refresh`."""

    def __init__(self, recorder: _capture.Recorder, store: Store, rows: int) -> None:
        self._recorder = recorder
        self._store = store
        self._max_rows = rows
        self._state: PythonState | None = None
        self._changes = 0
        #: Why the model, in that state, cannot be captured.
        self._obstacle: str | None = None
        self._sizes: dict[int, _Size] = {}
        self._pool: Pool = []
        self._pool_moves = store.pool_moves

    def refresh(self, model: Model) -> bool:
        """Drops the graphs if the model's Python state has changed, and returns whether it has."""
        if self._state is not None and self._state.describes(model):
            return False
        self.drop()
        self._state, self._obstacle = self._read_state(model), self._find_obstacle(model)
        return True

    def drop(self) -> None:
        """Lets go of the graphs, and of the pool's memory."""
        if self._sizes:
            self._recorder.start_over()
        self._sizes, self._pool = {}, []

    def can_decode(self, model: Model, rows: int) -> bool:
        if self._store.is_fitting_scales:
            return False
        known = self._sizes.get(self._size_for(rows))
        if self._obstacle is None and (known is None or known.replay is None):
            self._changes = self._changes + 1 if self.refresh(model) else 0
            if self._changes > _MOST_CHANGES:
                self._obstacle, self._changes = "its attributes change from step to step", 0
        if self._obstacle is not None:
            self.drop()
            warn_once(model.call, model.module, "CUDA graphs", self._obstacle)
        return self._obstacle is None

    def decode(self, model: Model, rows: list[Row], input_ids: torch.Tensor, state: BatchState) -> Any:
        """As `Runner.decode`. The output holds only the logits, which last until the next step."""
        size = self._load(model, rows, state)
        with after_page_copies(model.device):
            size.input_ids[: len(rows)] = input_ids
            output = self._run(model, size)
        return type(output)(logits=output.logits[: len(rows)])

    def _load(self, model: Model, rows: list[Row], state: BatchState) -> "_Size":
        """Reserves a token in each row, and readies a size for the step that stores them."""
        tables, slots = handed_over(self._store.extend(rows, np.ones(len(rows), np.int32)))
        with after_page_copies(model.device):
            size = self._size_with_room(tables, state)
            size.load(tables, slots, tables[0].lengths - 1 + [row.shift for row in rows])
        return size

    def _run(self, model: Model, size: "_Size") -> Any:
        if size.replay is None and size.has_run:
            try:
                size.replay = self._recorder.record(lambda: size.run(model))
            except Exception as error:  # If the cause is not the capture, the eager pass raises it again.
                cause = str(error).partition("\n")[0]
                self._obstacle = f"its forward cannot be captured ({cause})"
                warn_once(model.call, model.module, "CUDA graphs", self._obstacle)
        return size.run(model) if size.replay is None else size.replay()

    def _size_with_room(self, tables: list[PageTable], state: BatchState) -> "_Size":
        rows, entries = len(tables[0].lengths), len(tables[0].indices)
        count = self._size_for(rows)
        known = self._sizes.get(count)
        if self._store.pool_moves != self._pool_moves or (known and entries > known.capacity.table_entries):
            self.drop()
            self._pool_moves = self._store.pool_moves
        self._pool = self._pool or self._store.pool()
        if count not in self._sizes:
            capacity = Capacity(count, count, (2 * entries // rows + _SPARE_PAGES) * count)
            self._sizes[count] = _Size(capacity, self._store, self._pool, tables, state.first(count))
        return self._sizes[count]

    def _size_for(self, rows: int) -> int:
        size = max(_SMALLEST_SIZE, 1 << (rows - 1).bit_length())
        return min(self._max_rows, size if size <= _SIZE_STEP else rows + -rows % _SIZE_STEP)

    def _read_state(self, model: Model) -> PythonState:
        return PythonState(model)

    def _find_obstacle(self, model: Model) -> str | None:
        return foreign_code(model)


class GraphsOfOneCall(Graphs):
    """For one `generate`, whose pool grows and whose callbacks may change the model between two steps.

    The pool grows by `pages_ahead` a row at a time, if that is within `spare_pages` or only doubles it.
    """

    def __init__(self, *arguments: Any, pages_ahead: int, spare_pages: int) -> None:
        super().__init__(*arguments)
        self._pages_ahead = pages_ahead
        self._spare_pages = spare_pages
        self._steps_by_size = Counter[int]()
        self._batch_state: BatchState | None = None
        self._ahead: _Size | None = None
        #: Rows that already hold their next token, for which that size is loaded.
        self.rows_ahead: list[Row] = []

    def load_ahead(self, model: Model, rows: list[Row]) -> None:
        """May ready the next step while the device works on this one. That step must have these rows."""
        known = self._sizes.get(self._size_for(len(rows)))
        # With room for one more step, nothing is trimmed that the reserved tokens still see.
        if self._batch_state and known and known.replay and self._store.has_room(2 * len(rows)):
            self._ahead, self.rows_ahead = super()._load(model, rows, self._batch_state), rows

    def take_back(self) -> None:
        """Undoes `load_ahead`."""
        for row in self.rows_ahead:
            self._store.truncate(row, self._store.length(row) - 1)
        self._ahead, self.rows_ahead = None, []

    def drop(self) -> None:
        self.take_back()
        super().drop()

    def can_decode(self, model: Model, rows: int) -> bool:
        self._steps_by_size[super()._size_for(rows)] += 1
        if self._store.layout.states and self._sizes:  # A state cannot go back, so `_run` would be too late.
            self.refresh(model)
        return super().can_decode(model, rows)

    def _load(self, model: Model, rows: list[Row], state: BatchState) -> "_Size":
        self._batch_state = state
        if (size := self._ahead) is not None:
            assert rows is self.rows_ahead
            self._ahead, self.rows_ahead = None, []
            return size
        # Each move of the pool costs a capture, and the graphs would keep the old pool beside the new.
        store = self._store
        if not self._sizes or not store.has_room(len(rows)):
            self.drop()
            pages = min(
                len(rows) * self._pages_ahead, max(self._spare_pages, store.pages_used, 3 * len(rows))
            )
            store.trim(pages)
            with contextlib.suppress(MemoryError):
                store.reserve(pages)
        return super()._load(model, rows, state)

    def _run(self, model: Model, size: "_Size") -> Any:
        is_unchecked = size.replay is not None and not self._store.layout.states
        output = super()._run(model, size)
        # The check runs while the device works. A second pass writes over the keys of the first.
        return size.run(model) if is_unchecked and self.refresh(model) else output

    def _size_for(self, rows: int) -> int:
        wanted = super()._size_for(rows)
        larger = [count for count in self._sizes if count >= wanted]
        return min(larger) if larger and self._steps_by_size[wanted] <= _STEPS_TO_REPAY else wanted

    def _read_state(self, model: Model) -> PythonState:
        return WatchedState(model)

    def _find_obstacle(self, model: Model) -> str | None:
        if _capture.has_other_threads():
            return "the program has other threads, whose calls to the GPU could fail during a capture"
        return foreign_code(model)


class _Size:
    """The inputs, plans and graph of one batch size. A graph holds its plans to its own number of rows."""

    def __init__(
        self, capacity: Capacity, store: Store, pool: Pool, tables: list[PageTable], state: State
    ) -> None:
        self.capacity = capacity
        self.has_run = False
        self.replay: Callable[[], Any] | None = None
        self._layout = store.layout
        self._state = state
        self.input_ids = torch.zeros(capacity.rows, 1, dtype=torch.long, device=store.device)
        #: The positions, and then each group's slots.
        self._indices = torch.zeros(1 + len(pool), capacity.rows, dtype=torch.long, device=store.device)
        self._pass = PagedPass(pool, tables, self._indices[1:], capacity=capacity)

    def load(self, tables: list[PageTable], slots: NDArray[np.int64], positions: NDArray[Any]) -> None:
        self._pass.update(tables)
        host = np.zeros(self._indices.shape, np.int64)
        host[1:] = -1  # A spare row stores nothing.
        host[:, : len(positions)] = positions, *slots
        self._indices.copy_(upload(host, self.input_ids.device))

    def run(self, model: Model) -> Any:
        positions = self._indices[0, :, None]
        output = self._layout.forward(model, self._pass.attend, self.input_ids, positions, self._state)
        self.has_run = True
        return output
