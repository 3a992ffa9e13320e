"""The model runner: appends tokens to the rows of a `Store`, one forward pass at a time."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from cascadekv import Step

from ._forward import Call
from ._graphs import Graphs
from ._images import Images, image_token
from ._model import Model
from ._paged import PagedPass, handed_over
from ._states import BatchState, State
from ._store import Row, Store
from ._transfers import after_page_copies, upload

#: `Step.attend` sends its slots along with each layer's launches. More are quicker to upload once.
_MOST_STEP_TOKENS = 512


class Runner:
    """A model with what it keeps of its rows. It knows nothing of prompts, padding or sampling."""

    def __init__(self, model: Model, store: Store, max_rows: int = 0, outlives_call: bool = False) -> None:
        self.model = model
        self.store = store
        self.images = Images()
        #: Without them, every step runs eagerly.
        self.graphs: Graphs | None = None
        #: Whether the store is kept after `generate` returns.
        self.outlives_call = outlives_call
        self.has_decoded = False
        #: Of a decode step, if the first is not the largest.
        self._max_rows = max_rows
        self._batch_state: BatchState | None = None

    def fork(self, row: Row) -> Row:
        return self.store.fork(row, 1)[0]

    def lengths(self, rows: list[Row]) -> torch.Tensor:
        return torch.tensor([self.store.length(row) for row in rows], device="cpu")

    def positions(self, row: Row, count: int) -> NDArray[np.int64]:
        """Of its next tokens, if they are text."""
        return np.arange(count) + (self.store.length(row) + row.shift)

    def prefill(self, rows: list[Row], tokens: list[NDArray[np.int64]]) -> None:
        """Appends `tokens[i]` to `rows[i]`: text, or one whole image to one row.

        The model sees them as a single row, with no padding. But a recurrent layer would run one into the
        next, so a model with a state sees a batch, and they must be equally long.
        """
        ids, inputs = np.stack(tokens) if self.store.layout.states else np.concatenate(tokens)[None], None
        counts = list(map(len, tokens))
        positions = np.concatenate(list(map(self.positions, rows, counts))).reshape(ids.shape)
        if (key := int(ids[0, 0])) < 0:
            image, (row,) = self.images.by_key[key], rows
            ids = np.full_like(ids, image_token(self.model))
            positions = image.positions(positions[0] - row.shift, row.shift)[..., None, :]
            inputs = {name: tensor.to(self.model.device) for name, tensor in image.inputs.items()}
            row.shift += image.shift
        self.prefill_at(rows, counts, ids, positions, inputs)

    def prefill_at(
        self,
        rows: list[Row],
        counts: list[int],
        ids: NDArray[np.int64],
        positions: NDArray[np.int64],
        image: dict[str, torch.Tensor] | None = None,
    ) -> None:
        """As `prefill`, with the inputs as the model sees them."""
        state = [torch.cat(parts) for parts in zip(*map(self.own_state, rows), strict=True)]
        inputs = (upload(values, self.model.device) for values in (ids, positions))
        self._run(rows, counts, *inputs, state, is_prefill=True, image=image)
        for index, row in enumerate(rows):
            row.state = state if len(rows) == 1 else [part[index : index + 1].clone() for part in state]

    def decode(self, rows: list[Row], input_ids: torch.Tensor) -> Any:
        """Appends one token of `input_ids` `[rows, 1]` to each row, and returns the model's output.

        A row that has decoded and is left out of a step loses its state, unless `own_state` came between.
        """
        store, device = self.store, self.model.device
        if self._batch_state is None:
            self._batch_state = BatchState(store.layout.states, max(self._max_rows, len(rows)), device)
        if store.layout.states:
            self._batch_state.arrange([row.state for row in rows])
            for place, row in enumerate(rows):
                row.state = place
        store.trim(len(rows))
        if self.graphs is not None and self.graphs.can_decode(self.model, len(rows)):
            output = self.graphs.decode(self.model, rows, input_ids, self._batch_state)
        else:
            positions = upload(np.array([[store.length(row) + row.shift] for row in rows]), device)
            ids = upload(input_ids.numpy(), device) if input_ids.is_cpu else input_ids.to(device)
            output = self._run(rows, [1] * len(rows), ids, positions, self._batch_state.first(len(rows)))
        self.has_decoded = True
        return output

    def own_state(self, row: Row) -> State:
        """Gives a row of the last decode step a copy of its state."""
        if isinstance(row.state, int):
            assert self._batch_state is not None
            row.state = self._batch_state.copy_of(row.state)
        return row.state

    def watch(self, call: Call, k: torch.Tensor, v: torch.Tensor | None, options: dict[str, Any]) -> None:
        """A subclass sees here each attention call of a pass that is not replayed."""

    def _run(self, rows: list[Row], counts: list[int], *inputs: Any, **options: Any) -> Any:
        store, steps = self.store, self.store.extend(rows, counts)
        # A step attends causally, within a window at most. Only it can fit float8 scales.
        is_plain = not (store.layout.has_chunks or options.get("image"))
        if store.is_fitting_scales or (is_plain and sum(counts) <= _MOST_STEP_TOKENS):
            return self._forward(lambda *a, **k: self._attend(steps, *a, **k), *inputs, **options)
        tables, slots = handed_over(steps)
        with after_page_copies(store.device):
            paged = PagedPass(store.pool(), tables, upload(slots, store.device), q_lens=counts)
            return self._forward(paged.attend, *inputs, **options)

    def _forward(self, attend: Any, *inputs: Any, **options: Any) -> Any:
        def watched(group: int, index: int, call: Call, q: Any, k: Any, v: Any, **run_options: Any) -> Any:
            self.watch(call, k, v, run_options)
            return attend(group, index, call, q, k, v, **run_options)

        return self.store.layout.forward(self.model, watched, *inputs, **options)

    def _attend(
        self, steps: list[Step], group: int, index: int, call: Call, *qkv: Any, **options: Any
    ) -> Any:
        if not call.mask.is_causal:
            raise self.model.refusal("its images cannot fit float8 scales; give k_scale and v_scale")
        q, k, v = qkv  # A layer that shares keys stores the same ones again.
        return steps[group].attend(index, q, k, v, call.mask.window, **options)
