"""The forking KV cache. Its block manager and its pool are in C++, where every call is atomic."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import _core
from ._core import Sequence
from ._frameworks import framework_for, memory_owner
from ._frameworks.tracing import never_traced
from ._operations.tables import PageTable, host_int32
from .typing import DeviceLike, DTypeLike, Integers, RunOptions, Scale, StreamLike, Tensor

if TYPE_CHECKING:
    from typing_extensions import Unpack


class LayerArrays(NamedTuple):
    """One layer of a cache's pool, as DLPack arrays that share its memory and keep it allocated."""

    k_pages: Tensor
    """`[pages, page_size, kv_heads, dim]`, as is `v_pages`."""
    v_pages: Tensor
    """Of a latent cache: a view of `k_pages`."""
    k_scale: Tensor | None
    """For float8: float32 `[kv_heads]`, as is `v_scale`."""
    v_scale: Tensor | None


class KVCache:
    """Paged keys and values of every layer, for sequences that fork from one another.

    A fork copies nothing. A shared, partly filled last page is copied when a sequence extends into it. A call
    that raises, or is interrupted, leaves every sequence intact.

    Args:
        dtype: That of `q`, `k` and `v`.
        v_head_dim: That of V and the output, if it is not `head_dim`.
        latent: V is the first `v_head_dim` channels of K, which is stored once. `Step.attend` then takes None
            for `v`, and in float8 both have `k_scale`.
        min_pages, max_pages: The pool starts with `min_pages` pages of `page_size` tokens, and grows and
            shrinks between the two. If they are equal, it never moves.
        kv_dtype: "float8_e4m3fn" stores `x / scale` in one byte, rounded to nearest and saturated at 448.
        k_scale, v_scale: For float8: a number, `[layers]` or `[layers, kv_heads]`. Without one, a layer keeps
            the scale that its first `attend` is given, or else fits one for each head to its first tokens.
    """

    @never_traced
    def __init__(
        self,
        *,
        layers: int,
        kv_heads: int,
        head_dim: int,
        dtype: DTypeLike,
        device: DeviceLike,
        v_head_dim: int | None = None,
        latent: bool = False,
        page_size: int = 16,
        min_pages: int = 0,
        max_pages: int | None = None,
        kv_dtype: DTypeLike | None = None,
        k_scale: Scale | None = None,
        v_scale: Scale | None = None,
    ) -> None:
        self._core = _core.make_cache(
            layers=layers,
            kv_heads=kv_heads,
            head_dim=head_dim,
            v_head_dim=v_head_dim,
            latent=latent,
            dtype=dtype,
            device=device,
            page_size=page_size,
            min_pages=min_pages,
            max_pages=max_pages,
            kv_dtype=kv_dtype,
            k_scale=_host_scale(k_scale),
            v_scale=_host_scale(v_scale),
            memory_owner=memory_owner(device),
        )
        self._page_size = page_size

    @property
    def pages_used(self) -> int:
        """Pages that some sequence holds. One page spans all layers."""
        return self._core.pages().used

    @property
    def pages_saved(self) -> int:
        """How many more pages the sequences would hold if they shared none and none were trimmed."""
        return self._core.pages().saved

    @property
    def pages_cached(self) -> int:
        """Pages that are remembered, and that no sequence holds."""
        return self._core.pages().cached

    @property
    def pages_allocated(self) -> int:
        """The size of the pool."""
        return self._core.pages().allocated

    @property
    def pool_moves(self) -> int:
        """Rises whenever the pool grows or shrinks, which leaves the earlier `arrays` behind."""
        return self._core.pool_moves()

    @property
    def is_fitting_scales(self) -> bool:
        """Whether `attend` may still change a float8 scale. Until then, `arrays` and `hand_over` raise."""
        return self._core.is_fitting_scales()

    @never_traced
    def arrays(self, layer: int) -> LayerArrays:
        """The pages and scales of one layer, for a step that is handed over. Not on Vulkan."""
        return LayerArrays(*self._core.arrays(layer))

    @never_traced
    def create(self, tokens: Integers = ()) -> Sequence:
        """A new sequence. It is empty, or holds the longest remembered prefix of `tokens`, in whole pages."""
        return self._core.create(host_int32("KVCache.create: ", "tokens", tokens))

    @never_traced
    def fork(self, sequence: Sequence, n: int) -> list[Sequence]:
        """`n` new sequences with the tokens of `sequence`, which stays usable."""
        return self._core.fork(sequence, n)

    @never_traced
    def length(self, sequence: Sequence) -> int:
        """Its tokens, including those that `extend` has reserved."""
        return self._core.length(sequence)

    @never_traced
    def truncate(self, sequence: Sequence, length: int) -> None:
        """Keeps the first `length` tokens."""
        self._core.truncate(sequence, length)

    @never_traced
    def free(self, sequence: Sequence) -> None:
        """Ends a sequence. Pages that no other holds go back to the pool."""
        self._core.free(sequence)

    @never_traced
    def trim(self, window: int) -> None:
        """For layers that all attend within `window`: gives back the pages that no next token will see.

        A sequence that has lost pages cannot attend or be truncated to them, and `remember` leaves it out.
        """
        self._core.trim(window)

    @never_traced
    def extend(self, sequences: Iterable[Sequence], counts: Integers) -> Step:
        """Reserves `counts[i]` new tokens in `sequences[i]`, and returns the step that stores them.

        Raises:
            MemoryError: The tokens need more than `max_pages` pages, or more memory than the device has.
        """
        if not isinstance(sequences, Iterable):
            raise TypeError(f"KVCache.extend: sequences is {sequences!r}, expected a list of sequences")
        step = self._core.extend(list(sequences), host_int32("KVCache.extend: ", "counts", counts))
        return Step(step, self._page_size)

    @never_traced
    def reserve(self, pages: int) -> None:
        """Grows the pool at once, so that `pages` more pages fit without another move."""
        self._core.reserve(pages)

    @never_traced
    def remember(self, sequence: Sequence, tokens: Integers) -> None:
        """Indexes the sequence's whole pages by `tokens`, the ids of its first tokens, for `create` to find.

        The pages then outlive the sequence until their room is needed. The least recently used go first.
        """
        self._core.remember(sequence, host_int32("KVCache.remember: ", "tokens", tokens))

    @never_traced
    def forget(self) -> None:
        """Empties the index of `remember`. That is due whenever the model changes."""
        self._core.forget()


class Step:
    """The new tokens that `KVCache.extend` reserved. Call `attend` for each layer.

    It lasts until the next `extend` or `trim`, or until one of its sequences is forked, truncated, freed or
    remembered.
    """

    def __init__(self, core: _core.Step, page_size: int) -> None:
        self._core = core
        self._page_size = page_size

    @never_traced
    def attend(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor | None,
        window: int | None = None,
        *,
        stream: StreamLike | None = None,
        **run_options: Unpack[RunOptions],
    ) -> Any:
        """Stores `k` and `v` `[rows, kv_heads, dim]`, then attends causally with `q` `[rows, q_heads, dim]`.

        The rows are the new tokens of the step's sequences, back to back. `window` is that of `plan`. The
        other options and the result are those of `Plan.run`, without `layout`. A layer of a float8 cache
        has one `k_scale` and `v_scale` for all steps, which need not be repeated.
        """
        return self._core.attend(layer, q, k, v, window, stream, **run_options)

    @never_traced
    def hand_over(self) -> tuple[PageTable, NDArray[np.int64]]:
        """Leaves the step to a caller that runs `append_kv` and a plan on `KVCache.arrays`, as a graph must.

        The new tokens then count as stored in every layer.

        Returns:
            A table with a row for each sequence, which is empty if it has no new token, and the slots of
            the new tokens. Both are on the host.
        """
        indptr, indices, lengths, slots = self._core.hand_over()
        return PageTable(indptr, indices, lengths, self._page_size), slots


def _host_scale(scale: Any) -> object:
    """Numbers of any type and on any device, as a float32 array. The core refuses anything else by name."""
    framework = framework_for(scale.__class__)
    try:
        values = np.asarray(scale) if framework is None else framework.to_numpy(scale)
    except (TypeError, ValueError):
        return scale
    return values.astype(np.float32) if values.dtype.kind in "fiu" else scale
