"""The private extension module. Parameters typed `object` are checked, by name, on the other side."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

_Integers: TypeAlias = NDArray[np.int32]
# (indptr, indices, lengths, page_size, requests of an explicit level)
_Table: TypeAlias = tuple[_Integers, _Integers, _Integers, object, _Integers | None]
# (tables, q_lens)
_Batch: TypeAlias = tuple[list[_Table], _Integers | None]
# (causal, window, share, num_splits, kv_dtype, batch_invariant, capacity)
_Planning: TypeAlias = tuple[bool, object, object, object, object, bool, tuple[object, object, object] | None]
# (q, k, v, out, lse, layout, scale, softcap, sinks, mask, lse_base, k_scale, v_scale)
_Running: TypeAlias = tuple[object, ...]
# (shape, dtype, device)
_Summary: TypeAlias = tuple[tuple[int, ...], str, str]

version: str

class DeviceError(RuntimeError): ...

class Context:
    def __init__(self, call: str, stream: int, orders_inputs: bool, device: object) -> None: ...
    def summary(self, name: str, array: object, /) -> _Summary: ...

class Memory:
    def summary(self) -> _Summary: ...
    def strides(self) -> list[int]: ...
    def view(self, shape: Sequence[int], strides: Sequence[int], offset: int, /) -> Memory: ...
    def dlpack_device(self) -> tuple[int, int]: ...
    def export(self, is_versioned: bool, as_bits: bool, /) -> object: ...
    def order_after(self, stream: int, /) -> None: ...
    def order_before(self, stream: int, /) -> None: ...

class Plan:
    def run(self, context: Context, running: _Running, /) -> None: ...
    def run_directly(self, running: _Running, /) -> bool: ...
    def update(self, context: Context, batch: _Batch, /) -> None: ...
    def describe(self) -> tuple[list[tuple[int, int, int, int, int]], int, int, int, int]: ...
    def device(self) -> str: ...

def devices() -> list[tuple[str, str, list[str]]]: ...
def missing_backends() -> list[tuple[str, str]]: ...
def current_stream(array_type: type, device_index: int, /) -> int | None: ...
def synchronize(context: Context, /) -> None: ...
def set_num_threads(context: Context, count: int, /) -> None: ...
def get_num_threads() -> int: ...
def empty(context: Context, shape: tuple[object, ...], dtype: object, /) -> Memory: ...
def to_device(context: Context, array: object, /) -> Memory: ...
def merge_state(
    context: Context,
    v_a: object,
    s_a: object,
    v_b: object,
    s_b: object,
    out: object,
    lse: object,
    lse_base: object,
    /,
) -> None: ...
def merge_state_in_place(
    context: Context,
    v: object,
    s: object,
    v_other: object,
    s_other: object,
    mask: object,
    lse_base: object,
    /,
) -> None: ...
def merge_states(
    context: Context,
    v: object,
    s: object,
    indptr: object,
    num_rows: object,
    out: object,
    lse: object,
    lse_base: object,
    /,
) -> None: ...
def append_kv(
    context: Context,
    k_pages: object,
    v_pages: object,
    k: object,
    v: object,
    slots: object,
    layout: object,
    k_scale: object,
    v_scale: object,
    /,
) -> None: ...

append_kv_at_host_slots = append_kv

def plan(
    context: Context,
    batch: _Batch,
    q_heads: object,
    kv_heads: object,
    head_dim: object,
    dtype: object,
    planning: _Planning,
    /,
) -> Plan: ...
def paged_attention(context: Context, batch: _Batch, planning: _Planning, running: _Running, /) -> None: ...
def attention(context: Context, planning: _Planning, running: _Running, /) -> None: ...
