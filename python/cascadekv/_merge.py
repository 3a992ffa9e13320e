"""Exact merges of attention states over disjoint keys."""

from typing import cast

from ._call import Call
from .typing import DeviceLike, DTypeLike, LseBase, State, StreamLike, Tensor


def merge_state(
    v_a: Tensor,
    s_a: Tensor,
    v_b: Tensor,
    s_b: Tensor,
    *,
    lse_base: LseBase = "e",
    out: State | None = None,
    out_dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    stream: StreamLike | None = None,
) -> State:
    """Merges two states: outputs `[rows, heads, dim]` with float32 LSEs `[rows, heads]`.

    One state may be float32 beside a 16-bit one. The result has the dtype of `v_a` unless `out_dtype` or
    `out` says float32, which a chain of merges should use. An LSE of either infinity marks an empty state,
    whose output is ignored. A NaN LSE gives NaN.
    """
    call = Call("merge_state", "v_a", v_a, device, stream)
    values, lse = call.targets(out, out_dtype, True)
    call.core.merge_state(call.context, v_a, s_a, v_b, s_b, values, lse, lse_base)
    return cast(State, call.result(out, values, lse))


def merge_state_in_place(
    v: Tensor,
    s: Tensor,
    v_other: Tensor,
    s_other: Tensor,
    *,
    mask: Tensor | None = None,
    lse_base: LseBase = "e",
    device: DeviceLike | None = None,
    stream: StreamLike | None = None,
) -> None:
    """Merges `(v_other, s_other)` into `(v, s)`. A bool `mask` `[rows]` leaves its False rows as they are."""
    call = Call("merge_state_in_place", "v", v, device, stream)
    call.core.merge_state_in_place(call.context, v, s, v_other, s_other, mask, lse_base)


def merge_states(
    v: Tensor,
    s: Tensor,
    *,
    indptr: Tensor | None = None,
    num_rows: int | Tensor | None = None,
    lse_base: LseBase = "e",
    out: State | None = None,
    out_dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    stream: StreamLike | None = None,
) -> State:
    """Merges many states for each row: `v` `[rows, sets, heads, dim]` with `s` `[rows, sets, heads]`.

    Args:
        indptr: int32 or int64 `[rows + 1]`, on the device of `v`. With it, `v` is the ragged
            `[total, heads, dim]`. A row whose range is out of bounds gives NaN.
        num_rows: The live rows, as an int or as a one-element array that is read on the device. `indptr`
            past them is not looked at, and output rows past them are not written.
    """
    call = Call("merge_states", "v", v, device, stream)

    def merged(shape: tuple[int, ...]) -> tuple[int, ...]:
        if indptr is None:
            return shape[:1] + shape[2:]
        entries = call.context.summary("indptr", indptr)[0]
        return (max(entries[0] - 1, 0) if entries else 0, *shape[1:])

    values, lse = call.targets(out, out_dtype, True, merged)
    call.core.merge_states(call.context, v, s, indptr, num_rows, values, lse, lse_base)
    return cast(State, call.result(out, values, lse))
