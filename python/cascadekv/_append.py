"""Writing new tokens into a cache."""

from ._call import Call
from .typing import DeviceLike, Layout, Scale, StreamLike, Tensor


def append_kv(
    k_pages: Tensor,
    v_pages: Tensor,
    k: Tensor,
    v: Tensor,
    slots: Tensor,
    *,
    layout: Layout = "NHD",
    k_scale: Scale | None = None,
    v_scale: Scale | None = None,
    device: DeviceLike | None = None,
    stream: StreamLike | None = None,
) -> None:
    """Stores `k` and `v` `[tokens, kv_heads, dim]` in a paged or dense cache of the same dtype.

    A float8 cache also takes wider dtypes. It gets `x / scale`, rounded to nearest and saturated at 448.

    Args:
        slots: int32 or int64 `[tokens]`, on the cache's device: `page * page_size + offset`, or the token's
            index in a dense cache. A slot outside the cache, such as -1, is skipped. No slot may repeat.
        k_scale, v_scale: A number, or a float32 array `[kv_heads]`. The default is 1.
    """
    call = Call("append_kv", "k_pages", k_pages, device, stream)
    call.core.append_kv(call.context, k_pages, v_pages, k, v, slots, layout, k_scale, v_scale)
