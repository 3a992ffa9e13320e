"""A wrapper's step, and the cascadekv plans that compute it.

`run` and `forward` may change the window and `causal`, which a cascadekv plan fixes. So a step may need
several plans.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from cascadekv import Capacity, Level, PageTable, Plan, Ragged, plan

from ._arguments import Heads
from ._options import Options
from ._tables import HostIntegers

_NO_REQUESTS = PageTable([0], [], [], 1)


class _Key(NamedTuple):
    """The arguments of `cascadekv.plan` that `Plan.update` cannot change."""

    heads: Heads
    causal: bool
    window: int | None
    batch_invariant: bool


class Step(NamedTuple):
    """What one call of a wrapper's `plan` asks for."""

    table: PageTable | Ragged | list[Level]
    q_lens: HostIntegers
    heads: Heads
    options: Options
    batch_invariant: bool = False
    has_sinks: bool | None = None
    mask: Tensor | None = None

    def with_options(self, options: Options) -> "Step":
        return self._replace(options=options)

    def key(self) -> _Key:
        return _Key(self.heads, self.options.causal, self.options.window, self.batch_invariant)


class Plans:
    """The plans of one batch: one for each `_Key` that it has been run with."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._capacity: Capacity | None = None
        self._current: dict[_Key, Plan] = {}
        self._idle: dict[_Key, Plan] = {}  # Those of the step before, emptied and kept for their memory.
        self._first: tuple[_Key, Plan] | None = None
        self.loaded: Step | None = None

    def load(self, call: str, step: Step, capacity: Capacity | None = None) -> None:
        """Moves to the next batch. If it raises, every plan still has the old one.

        The first capacity stays, because CUDA graphs may have captured the buffers that were made for it.
        """
        capacity, key = self._capacity or capacity, step.key()
        updated: list[Plan] = []
        try:
            for other_key, other in self._current.items():
                # With a capacity, a graph may replay any plan. Without one, emptying a plan makes it
                # refuse if a graph has captured it, and costs less than planning what may never run.
                _update(call, other, step if capacity or other_key == key else None, capacity)
                updated.append(other)
            first = self._current.get(key) or self._add(step, capacity)
        except BaseException:
            for other in updated:
                _update(call, other, self.loaded, capacity)
            raise
        if capacity is None:
            del self._current[key]
            self._current, self._idle = {key: first}, self._current
        self.loaded, self._capacity, self._first = step, capacity, (key, first)

    def get(self, step: Step) -> Plan:
        """The plan for the loaded batch, which `step` holds too, under the options of `step`."""
        key = step.key()
        # torch.compile would guard on the identity of a dictionary's keys, which changes with every step.
        if self._first is not None and self._first[0] == key:
            return self._first[1]
        return self._current.get(key) or self._add(step, self._capacity)

    def _add(self, step: Step, capacity: Capacity | None) -> Plan:
        key = step.key()
        if (added := self._idle.pop(key, None)) is not None:
            added.update(step.table, step.q_lens)
        else:
            added = plan(
                step.table,
                q_heads=key.heads.q_heads,
                kv_heads=key.heads.kv_heads,
                head_dim=key.heads.head_dim,
                v_head_dim=key.heads.v_head_dim,
                dtype=key.heads.dtypes.q,
                kv_dtype=key.heads.dtypes.kv,
                device=self._device,
                q_lens=step.q_lens,
                causal=key.causal,
                window=key.window,
                batch_invariant=key.batch_invariant,
                capacity=capacity,
            )
        self._current[key] = added
        return added


def _update(call: str, target: Plan, step: Step | None, capacity: Capacity | None) -> None:
    """Gives `target` the batch of `step`, or an empty one."""
    try:
        if step is None:
            target.update(_NO_REQUESTS)
        else:
            target.update(step.table, step.q_lens)
    except ValueError as error:
        if capacity is None and "capacity" in str(error):
            raise ValueError(
                f"{call}: a CUDA graph has captured this wrapper, and would go on replaying the old step; "
                "use a wrapper with use_cuda_graph=True, or delete the graph first"
            ) from error
        raise
