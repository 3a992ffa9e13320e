"""Context parallelism: each rank attends to its own shard of the keys, and the states are merged."""

import contextlib
import functools

try:
    import torch
    import torch.distributed as dist
except ImportError as error:
    raise ImportError("cascadekv.distributed needs torch; install it") from error

from cascadekv import State, merge_states
from cascadekv.typing import DTypeLike, LseBase, dtype_name

__all__ = ["merge_across"]

_CALL = "merge_across"
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_LSE_COLUMNS = 4  # One holds the LSE, and the rest pad it to 16 bytes to keep the next vector aligned.


def merge_across(
    state: State,
    group: "dist.ProcessGroup | None" = None,
    *,
    lse_base: LseBase = "e",
    out_dtype: DTypeLike | None = None,
) -> State:
    """Merges the states that the ranks of `group` hold for the same queries. Every rank gets the same bits.

    Each rank merges one slice of all the ranks' states, in rank order, and then the slices are gathered. So a
    rank sends about two states in float32, however many ranks and keys there are.

    Args:
        state: torch tensors `[..., heads, dim]` and `[..., heads]`, of one shape on all ranks. Attend with
            `out_dtype="float32"` to round only once. A rank with no keys passes the empty state.
        group: By default all ranks. Use gloo for the CPU and NCCL for CUDA.
        lse_base: The base of the LSEs, "e" or "2", the same on all ranks.
        out_dtype: The dtype of the result, by default that of `state.out`.

    Raises:
        ValueError: On every rank, if the ranks differ in shape or `lse_base`.
    """
    out, lse = _checked(state)
    dtype = out.dtype if out_dtype is None else getattr(torch, dtype_name(out_dtype), None)
    if dtype not in _DTYPES:
        raise TypeError(f"{_CALL}: out_dtype is {out_dtype}, expected float16, bfloat16 or float32")
    if lse_base not in ("e", "2"):
        raise ValueError(f"{_CALL}: lse_base is {lse_base!r}, expected 'e' or '2'")
    if not dist.is_initialized():
        raise ValueError(
            f"{_CALL}: there is no process group; call torch.distributed.init_process_group first"
        )
    if dist.get_rank(group) < 0:
        raise ValueError(f"{_CALL}: rank {dist.get_rank()} is not in the group")
    ranks, vectors, dim = dist.get_world_size(group), lse.numel(), out.shape[-1]
    # A capture allows no waiting. NCCL needs a warm-up call before one, and that call has been checked.
    if not (out.is_cuda and torch.cuda.is_current_stream_capturing()):
        _check_agreement(out, lse_base, group)

    # The slices are equal, so the last ones are padded with zeros.
    sent = lse.new_zeros(ranks, max(1, -(-vectors // ranks)), dim + _LSE_COLUMNS)
    live = sent.flatten(0, 1)[:vectors].view(*lse.shape, dim + _LSE_COLUMNS)
    live[..., :dim], live[..., dim] = out, lse
    received, merged = torch.empty_like(sent), torch.zeros_like(sent[0])
    dist.all_to_all_single(received, sent, group=group)
    merge_states(*_as_state(received.transpose(0, 1)), lse_base=lse_base, out=_as_state(merged))
    dist.all_gather(list(sent.unbind()), merged, group=group)
    return State(live[..., :dim].to(dtype).contiguous(), live[..., dim].contiguous())


def _as_state(packed: torch.Tensor) -> State:
    """Views of `[..., dim + _LSE_COLUMNS]` in which each vector is a row with one head."""
    dim = packed.shape[-1] - _LSE_COLUMNS
    return State(packed[..., None, :dim], packed[..., dim : dim + 1])


def _checked(state: object) -> tuple[torch.Tensor, torch.Tensor]:
    if not isinstance(state, tuple) or len(state) != 2 or not all(map(torch.is_tensor, state)):
        raise TypeError(f"{_CALL}: state is a {type(state).__name__}, expected a State of two torch tensors")
    out, lse = state
    if out.dtype not in _DTYPES or lse.dtype != torch.float32:
        raise TypeError(
            f"{_CALL}: state has dtypes {dtype_name(out.dtype)} and {dtype_name(lse.dtype)}, "
            "expected float16, bfloat16 or float32 with a float32 LSE"
        )
    if out.ndim < 2 or out.shape[:-1] != lse.shape or not 1 <= out.shape[-1] <= 512:
        raise ValueError(
            f"{_CALL}: state has shapes {list(out.shape)} and {list(lse.shape)}, "
            "expected [..., heads, dim] with a dim of 1 to 512, and [..., heads]"
        )
    if out.device != lse.device:
        raise ValueError(f"{_CALL}: state is on {out.device} and {lse.device}, expected one device")
    if torch.is_grad_enabled() and (out.requires_grad or lse.requires_grad):
        raise ValueError(f"{_CALL}: state requires grad, but there is no backward pass; use torch.no_grad()")
    return out, lse


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def _check_agreement(out: torch.Tensor, lse_base: LseBase, group: "dist.ProcessGroup | None") -> None:
    """If ranks send different sizes, gloo ends the process, and NCCL hangs or returns garbage."""
    digest = hash((*out.shape, lse_base == "2"))  # A tuple of ints has one hash in every process.
    # On a stream of its own, the answer waits for the group's earlier collectives but not for `out`.
    with torch.cuda.stream(_side_stream(out.device)) if out.is_cuda else contextlib.nullcontext():
        extremes = torch.tensor([digest, ~digest], device=out.device)
        dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
        highest, inverted_lowest = extremes.tolist()
    if highest != ~inverted_lowest:
        raise ValueError(
            f"{_CALL}: this rank has shape {list(out.shape)} and lse_base {lse_base!r}, but another differs; "
            "expected the same on all"
        )
