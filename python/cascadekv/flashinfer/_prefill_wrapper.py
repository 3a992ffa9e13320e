"""What the wrappers with any number of queries for each request have in common."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._arguments import PagedCache, check_tensors, choice, integer
from ._masks import trimmed_copy
from ._options import Scales
from ._plans import Step
from ._wrapper import BatchWrapper


class PrefillWrapper(BatchWrapper):
    """Adds custom masks, a limit on the rows, and the layout of the LSE."""

    def _reserve(self, max_total_num_rows: int | None, custom_mask_buf: Tensor | None) -> None:
        self._zeroes_output = bool(self._buffers)
        self._max_rows: int | None = None
        if max_total_num_rows is not None:
            self._max_rows = integer(self._name, "max_total_num_rows", max_total_num_rows, 0)
        self._mask_bytes = 0 if custom_mask_buf is None else custom_mask_buf.numel()
        self._graph_mask: Tensor | None = None

    def _load_masked(
        self, call: str, step: Step, tables: Sequence[Tensor], mask: Tensor | None, page_size: int
    ) -> None:
        rows = int(step.q_lens.sum())
        max_rows = rows if self._max_rows is None else self._max_rows
        if rows > max_rows:
            raise ValueError(
                f"{call}: the batch has {rows} rows, but max_total_num_rows is {max_rows}; "
                "with use_cuda_graph its default is the rows of the first plan"
            )
        if mask is None:
            self._load(call, step, tables, max_rows)
        elif not self._buffers:
            self._load(call, step._replace(mask=trimmed_copy(mask, self.device)), tables, max_rows)
        else:
            graph_mask = self._room_for(call, mask, max_rows, page_size)
            self._load(call, step._replace(mask=graph_mask), tables, max_rows)
            graph_mask[:rows, graph_mask.shape[1] - mask.shape[1] :] = mask
            self._graph_mask = graph_mask
        if self._buffers:
            self._max_rows = max_rows

    def _room_for(self, call: str, mask: Tensor, max_rows: int, page_size: int) -> Tensor:
        """The tensor that holds the mask of every step, because a CUDA graph keeps its address."""
        max_keys = min(8 * self._mask_bytes, self._buffers[0].entries * page_size)
        if mask.shape[1] > max_keys:
            raise ValueError(f"{call}: the mask does not fit custom_mask_buf, of {self._mask_bytes} bytes")
        if self._graph_mask is not None:
            return self._graph_mask
        return torch.ones(max_rows, max_keys, dtype=torch.bool, device=self.device)

    def _run_in_layout(
        self,
        call: str,
        q: Tensor,
        cache: PagedCache,
        scales: Scales,
        lse_layout: str,
        *,
        lse: Tensor | None,
        return_lse: bool,
        **others: Any,
    ) -> Any:
        check_tensors(call, q=q)
        is_transposed = choice(call, "lse_layout", lse_layout, {"NH": False, "HN": True}) and return_lse
        if is_transposed and lse is not None and (lse.shape[::-1], lse.dtype) != (q.shape[:2], torch.float32):
            raise ValueError(
                f"{call}: lse is {lse.dtype} {list(lse.shape)}, expected float32 [q_heads, rows]"
            )
        step, by_row = self._planned(call), None if is_transposed else lse
        result = self._run(call, step, q, cache, scales, lse=by_row, return_lse=return_lse, **others)
        if not is_transposed:
            return result
        return result[0], result[1].T.contiguous() if lse is None else lse.copy_(result[1].T)
