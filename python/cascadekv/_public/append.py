"""Writing new tokens into a cache."""

from ..typing import DeviceLike, Layout, Scale, StreamLike, Tensor
from .route import operations


def append_kv(
    k_pages: Tensor,
    v_pages: Tensor | None,
    k: Tensor,
    v: Tensor | None,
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
        v_pages, v: None for a latent cache, whose values are a part of its keys. `v_pages` may be `k_pages`
            shifted along its first axis, as long as no key lands on a value.
        slots: int32 or int64 `[tokens]`, on the cache's device: `page * page_size + offset`, or the token's
            index in a dense cache. -1 skips a token. Any other slot outside the cache raises `ValueError`:
            at once if the slots are host memory, or else from the device's first call after the kernel ran.
            No slot may repeat. In host memory, one that does raises too.
        k_scale, v_scale: A number, or a float32 array `[kv_heads]`. The default is 1.
    """
    operations().append_kv(
        k_pages=k_pages,
        v_pages=v_pages,
        k=k,
        v=v,
        slots=slots,
        layout=layout,
        k_scale=k_scale,
        v_scale=v_scale,
        device=device,
        stream=stream,
    )
