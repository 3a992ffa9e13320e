"""Takes the workspace of the largest step while vLLM measures memory, and keeps it.

That forward pass has no cache, so it runs no plan. A workspace that grew later would compete with the cache,
which gets all the memory that is left.
"""

from weakref import WeakValueDictionary

import torch

import cascadekv
from cascadekv import PageTable, Plan

from ._plans import LayerKind

#: A plan has at most this many partial states for each row, beside those that fill the device.
_STATES_PER_ROW = 4
#: Rows times heads, whose states stand for those that fill the device. An H100 needs about 51,000.
_SPARE_QUERIES = 65536
_KEYS = 4096

_reserves = WeakValueDictionary[tuple[LayerKind, torch.device, int], Plan]()


def reserve_workspace(kind: LayerKind, device: torch.device, max_rows: int) -> Plan:
    """A plan that never runs. While it lives, all the plans of this stream share its workspace."""
    kind = kind._replace(window=None)
    reserve = _reserves.get((kind, device, max_rows))
    if reserve is None:
        reserve = _reserves[kind, device, max_rows] = cascadekv.plan(
            PageTable.from_block_table([[0]], [_KEYS], page_size=_KEYS),
            **kind._asdict(),
            device=device,
            q_lens=[max_rows + _SPARE_QUERIES // kind.q_heads],
            num_splits=_STATES_PER_ROW,
        )
    return reserve
