"""Writing new tokens into a cache."""

from . import _core
from ._call import Call
from ._types import DeviceLike, Layout, StreamLike, Tensor


def append_kv(
    k_pages: Tensor,
    v_pages: Tensor,
    k: Tensor,
    v: Tensor,
    slots: Tensor,
    *,
    layout: Layout = "NHD",
    device: DeviceLike | None = None,
    stream: StreamLike | None = None,
) -> None:
    """Stores `k` and `v` `[tokens, kv_heads, dim]` in a paged or dense cache of the same dtype.

    Args:
        slots: int32 or int64 `[tokens]`, on the cache's device: `page * page_size + offset`, or the token's
            index in a dense cache. A slot outside the cache, such as -1, is skipped. No slot may repeat.
    """
    call = Call("append_kv", "k_pages", k_pages, device, stream)
    _core.append_kv(call.context, k_pages, v_pages, k, v, slots, layout)
