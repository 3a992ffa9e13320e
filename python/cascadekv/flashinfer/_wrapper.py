"""What the wrapper classes have in common: a step's host tables, and the plans made from them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._attention import Plan, plan
from .._description import Description
from .._tables import PageTable, Tables, _counts, _on_host
from ..typing import Capacity, Integers, State
from ._conventions import (
    DTypes,
    PagedCache,
    Scoring,
    check_encoding,
    check_tensors,
    layout_of,
    split_cache,
    window_of,
)

Counts: TypeAlias = NDArray[np.int32]


class Geometry(NamedTuple):
    q_heads: int
    kv_heads: int
    head_dim: int
    page_size: int


class Rules(NamedTuple):
    """What a plan is made for, and the old `forward` may change from one call to the next."""

    dtypes: DTypes
    causal: bool = False
    window: int | None = None
    is_invariant: bool = False


class Step(NamedTuple):
    table: Tables
    q_lens: Counts
    geometry: Geometry
    rules: Rules
    scoring: Scoring
    mask: Tensor | None = None


def host_table(
    call: str, indptr: Integers, indices: Integers, last_page_len: Integers, page_size: int
) -> PageTable:
    """A copy, because the step may be planned again after the caller has reused the arrays."""
    arrays = PageTable.from_last_page_len(indptr, indices, last_page_len, page_size)._read(f"{call}: ")
    indptr, indices, lengths = (array.copy() for array in arrays)
    return PageTable(indptr, indices, lengths, page_size)


def query_counts(call: str, qo_indptr: Integers, table: PageTable) -> Counts:
    bounds, requests = _counts(f"{call}: ", "qo_indptr", qo_indptr), len(table.lengths)
    counts = np.diff(bounds)
    if len(bounds) != requests + 1 or bounds[0] != 0 or (counts < 0).any():
        raise ValueError(f"{call}: qo_indptr is {bounds}, expected {requests + 1} entries that rise from 0")
    return counts


def check_restatement(call: str, name: str, given: Integers | None, known: Counts) -> None:
    """Some of FlashInfer's kernels believe such an argument, and others the page table."""
    if given is not None and not np.array_equal(_on_host(f"{call}: ", name, given), known):
        raise NotImplementedError(
            f"{call}: {name} that differ from what the indptr arrays say are not supported"
        )


def check_block_tables(call: str, block_tables: Integers | None, table: PageTable) -> None:
    if block_tables is None:
        return
    blocks, indptr = _on_host(f"{call}: ", "block_tables", block_tables, rank=2), table.indptr
    pages = np.diff(indptr)[: len(blocks), None]
    live = blocks[: len(pages)][np.arange(blocks.shape[1]) < pages]
    check_restatement(call, "block_tables", live, table.indices[indptr[0] : indptr[-1]])


def is_fixed(fixed_split_size: int | None, disable_split_kv: bool) -> bool:
    """Programs set these two for batch invariance."""
    return disable_split_kv or fixed_split_size not in (None, -1)


class Plans:
    """The plans of the current step, one for each set of rules that it is run under."""

    def __init__(self, device: object) -> None:
        self._device = device
        self._plans: dict[Rules, Plan] = {}
        self._current: set[Rules] = set()
        self._loaded: tuple[Rules, Plan] | None = None
        self.capacity: Capacity | None = None
        self.step: Step | None = None

    def load(self, step: Step, capacity: Capacity | None = None) -> None:
        """The first capacity stays, because graphs may have captured the buffers made for it."""
        is_alike = self.step is not None and self.step.geometry == step.geometry
        plans = self._plans if is_alike else {}
        capacity = (self.capacity if is_alike else None) or capacity
        # A replay never asks for its plan, so with a capacity every plan follows at once.
        current = {step.rules, *(plans if capacity else ())}
        for rules in current:
            plans[rules] = self._planned(plans.get(rules), step, rules, capacity)
            if is_alike:  # If a later plan refuses the step, this one goes back when it is next asked for.
                self._current.discard(rules)
                self._loaded = None
        self.step, self.capacity, self._plans, self._current = step, capacity, plans, current
        self._loaded = step.rules, plans[step.rules]

    def under(self, step: Step, rules: Rules) -> Plan:
        # torch.compile would guard on the identity of a dictionary's keys, which changes with every step.
        if self._loaded is not None and self._loaded[0] == rules:
            return self._loaded[1]
        if rules not in self._current:
            self._plans[rules] = self._planned(self._plans.get(rules), step, rules, self.capacity)
            self._current.add(rules)
        return self._plans[rules]

    def _planned(self, earlier: Plan | None, step: Step, rules: Rules, capacity: Capacity | None) -> Plan:
        if earlier is not None:
            earlier.update(step.table, step.q_lens)
            return earlier
        return plan(
            step.table,
            q_heads=step.geometry.q_heads,
            kv_heads=step.geometry.kv_heads,
            head_dim=step.geometry.head_dim,
            dtype=rules.dtypes.q,
            kv_dtype=rules.dtypes.kv,
            device=self._device,
            q_lens=step.q_lens,
            causal=rules.causal,
            window=rules.window,
            batch_invariant=rules.is_invariant,
            capacity=capacity,
        )


class GraphBuffers:
    """The buffers that come with `use_cuda_graph`. They set a wrapper's capacity and mirror its tables."""

    def __init__(self, call: str, **buffers: Any) -> None:
        """The last two buffers hold the page ids and `last_page_len`."""
        check_tensors(call, **buffers)
        self._buffers: dict[str, Tensor] = buffers
        *_, self.entries, self.requests = map(len, buffers.values())

    def check(self, call: str, tables: Sequence[Tensor]) -> None:
        for (name, buffer), table in zip(self._buffers.items(), tables, strict=True):
            check_tensors(call, **{f"the table for {name}": table})
            if len(table) > len(buffer):
                raise ValueError(f"{call}: {name} has room for {len(buffer)} entries, and {len(table)} came")

    def fill(self, tables: Sequence[Tensor]) -> None:
        """No kernel here reads them, but the caller's own may."""
        for buffer, table in zip(self._buffers.values(), tables, strict=True):
            buffer[: len(table)].copy_(table)


class Wrapper:
    """The workspace only names the device, because a plan owns its memory."""

    def __init__(self, float_workspace_buffer: Tensor, kv_layout: str = "NHD") -> None:
        self._name = type(self).__name__
        check_tensors(self._name, float_workspace_buffer=float_workspace_buffer)
        self.device = float_workspace_buffer.device
        self._layout = layout_of(self._name, kv_layout)
        self._plans = Plans(self.device)
        self._buffers: list[GraphBuffers] = []

    @property
    def is_cuda_graph_enabled(self) -> bool:
        return bool(self._buffers)

    def describe(self) -> Description:
        """The prefixes that the planned step shares. FlashInfer has no such call."""
        step = self._step(f"{self._name}.describe")
        return self._plans.under(step, step.rules).describe()

    def reset_workspace_buffer(self, *buffers: object, **named_buffers: object) -> None:
        """Has no effect, because no workspace is used."""

    def prewarm_paged_kv_stride_variant(self, variant: str = "independent") -> None:
        """Has no effect, because no kernel is compiled at run time."""

    def end_forward(self) -> None:
        """Has no effect. Programs for earlier versions of FlashInfer call it."""

    def _step(self, call: str) -> Step:
        if self._plans.step is None:
            raise ValueError(f"{call}: nothing is planned; call plan or begin_forward first")
        return self._plans.step

    def _replace_options(
        self,
        encoding: str,
        window_left: int,
        soft_cap: float | None,
        sm_scale: float | None,
        causal: bool | None = None,
    ) -> None:
        """The old `forward` puts its own options, defaults included, in place of those of `plan`."""
        call = f"{self._name}.forward"
        step = self._step(call)
        check_encoding(call, encoding)
        is_causal = step.rules.causal if causal is None or step.mask is not None else causal
        rules = step.rules._replace(causal=is_causal, window=window_of(window_left))
        self._plans.step = step._replace(rules=rules, scoring=Scoring(sm_scale, soft_cap))

    def _attend(
        self,
        call: str,
        q: Tensor,
        cache: PagedCache,
        scales: tuple[Any, Any, Any] = (None, None, None),
        window_left: int | None = None,
        *,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        **options: Any,
    ) -> Any:
        """Either of `out` and `lse` may be given without the other."""
        step = self._step(call)
        check_tensors(call, q=q)
        k, v = split_cache(call, cache, self._layout)
        rules = step.rules if window_left is None else step.rules._replace(window=window_of(window_left))
        if out is None:
            out = q.new_empty(q.shape, dtype=getattr(torch, rules.dtypes.out))
        if lse is None and return_lse:
            lse = q.new_empty(q.shape[:-1], dtype=torch.float32)
        Scoring(step.scoring.sm_scale, step.scoring.soft_cap, *scales).attend(
            call,
            self._plans.under(step, rules).run,
            q,
            k,
            v,
            layout=self._layout,
            mask=None if step.mask is None else step.mask[: len(q)],
            out=out if lse is None else State(out, lse),
            return_lse=lse is not None,
            **options,
        )
        return (out, lse) if return_lse else out
