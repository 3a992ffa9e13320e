"""Exact merges of attention states over disjoint keys."""

from typing import cast

from ..typing import DeviceLike, DTypeLike, LseBase, State, StreamLike, Tensor
from .route import operations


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
    state = operations().merge_state(
        v_a=v_a,
        s_a=s_a,
        v_b=v_b,
        s_b=s_b,
        lse_base=lse_base,
        out=out,
        out_dtype=out_dtype,
        device=device,
        stream=stream,
    )
    return cast(State, state)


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
    operations().merge_state_in_place(
        v=v, s=s, v_other=v_other, s_other=s_other, mask=mask, lse_base=lse_base, device=device, stream=stream
    )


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
    state = operations().merge_states(
        v=v,
        s=s,
        indptr=indptr,
        num_rows=num_rows,
        lse_base=lse_base,
        out=out,
        out_dtype=out_dtype,
        device=device,
        stream=stream,
    )
    return cast(State, state)
