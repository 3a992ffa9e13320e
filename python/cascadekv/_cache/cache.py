"""Sequences that share pages, and the reservation of slots for their new tokens."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np

from .. import _core
from .._compiler import never_traced
from .._tables import PageTable, _counts
from ..typing import DeviceLike, DTypeLike, Integers, Scale, dtype_name
from .checks import INT32_MAX, integer
from .ledger import Ledger, Pages
from .pool import Pool
from .scales import Scales
from .step import Batch, Format, Plans, Step

_DTYPES = ("float16", "bfloat16", "float32")
_FLOAT8 = "float8_e4m3fn"
_MAX_HEAD_DIM = 512
_NO_PAGES: Pages = np.zeros(0, np.int32)

#: (the first token of a step, the layers that the step never stored)
_Gap = tuple[int, frozenset[int]]


class Sequence:
    """A handle on the tokens of one sequence, valid until `KVCache.free`."""

    __slots__ = ("_gaps", "_ledger", "_length", "_pages")

    def __init__(self, ledger: Ledger, pages: Pages, length: int, gaps: tuple[_Gap, ...]) -> None:
        self._ledger: Ledger | None = ledger  # None once freed.
        self._pages = pages  # Exactly as many as `length` needs.
        self._length = length
        self._gaps = gaps

    def __repr__(self) -> str:
        return "<freed sequence>" if self._ledger is None else f"<sequence of {self._length} tokens>"


class KVCache:
    """Paged keys and values of every layer, for sequences that fork from one another.

    A fork copies nothing. A shared, partly filled last page is copied when a sequence extends into it. The
    pool grows on demand, up to `max_pages` pages of `page_size` tokens each. A call that raises leaves every
    sequence as it was. Use a cache from one thread at a time.

    Args:
        dtype: That of `q`, `k` and `v`.
        kv_dtype: "float8_e4m3fn" stores `x / scale` in one byte, rounded to nearest and saturated at 448.
        k_scale, v_scale: For float8: a number, `[layers]` or `[layers, kv_heads]`. Without one, a layer keeps
            the scale that its first `attend` is given, or 1.
    """

    def __init__(
        self,
        *,
        layers: int,
        kv_heads: int,
        head_dim: int,
        dtype: DTypeLike,
        device: DeviceLike,
        page_size: int = 16,
        max_pages: int | None = None,
        kv_dtype: DTypeLike | None = None,
        k_scale: Scale | None = None,
        v_scale: Scale | None = None,
    ) -> None:
        call = "KVCache"
        layers = integer(call, "layers", layers, 1)
        kv_heads = integer(call, "kv_heads", kv_heads, 1)
        head_dim = integer(call, "head_dim", head_dim, 1, _MAX_HEAD_DIM)
        page_size = integer(call, "page_size", page_size, 1, INT32_MAX // kv_heads)
        self._max_pages = INT32_MAX if max_pages is None else integer(call, "max_pages", max_pages, 1)
        if (name := dtype_name(dtype)) not in _DTYPES:
            hint = "; give it as kv_dtype" if name == _FLOAT8 else ""
            raise TypeError(f"{call}: dtype is {name}, expected float16, bfloat16 or float32{hint}")
        if (stored := name if kv_dtype is None else dtype_name(kv_dtype)) not in (name, _FLOAT8):
            raise TypeError(f"{call}: kv_dtype is {stored}, expected {_FLOAT8} or the dtype, {name}")
        # Settles "cuda" as the device that is current now.
        resolved = _core.empty(_core.Context(call, 0, True, device), (0,), name).summary()[2]
        self._pool = Pool(layers, page_size, kv_heads, head_dim, stored, resolved)
        scales = None
        if stored == _FLOAT8:
            sizes = layers, kv_heads, resolved
            scales = Scales("k_scale", k_scale, *sizes), Scales("v_scale", v_scale, *sizes)
        elif k_scale is not None or v_scale is not None:
            raise ValueError(f"{call}: a scale is given for pages of {stored}, expected kv_dtype={_FLOAT8!r}")
        self._format = Format(name, scales)
        self._ledger = Ledger()
        self._step: Step | None = None
        self._starts: dict[Sequence, int] = {}  # The lengths of the live step's sequences before it.
        self._spare_plans: Plans = {}

    @property
    def pages_used(self) -> int:
        """Pages that some sequence holds. One page spans all layers."""
        return self._ledger.used

    @property
    def pages_saved(self) -> int:
        """How many more pages the sequences would hold if they shared none."""
        return int(self._ledger.holders.sum()) - self._ledger.used

    def create(self) -> Sequence:
        """A new, empty sequence."""
        return Sequence(self._ledger, _NO_PAGES, 0, ())

    def fork(self, sequence: Sequence, n: int) -> list[Sequence]:
        """`n` new sequences with the tokens of `sequence`, which stays usable."""
        self._check("KVCache.fork", "sequence", sequence)
        n = integer("KVCache.fork", "n", n, 0)
        if sequence in self._starts:
            self._end_step("a fork of one of its sequences")
        children = [
            Sequence(self._ledger, sequence._pages, sequence._length, sequence._gaps) for _ in range(n)
        ]
        self._ledger.share(sequence._pages, n)
        return children

    def length(self, sequence: Sequence) -> int:
        """Its tokens, including those that `extend` has reserved."""
        self._check("KVCache.length", "sequence", sequence)
        return sequence._length

    def truncate(self, sequence: Sequence, length: int) -> None:
        """Keeps the first `length` tokens."""
        self._check("KVCache.truncate", "sequence", sequence)
        length = integer("KVCache.truncate", "length", length, 0, sequence._length)
        self._shorten(sequence, length, "one of its sequences was truncated")

    def free(self, sequence: Sequence) -> None:
        """Ends a sequence. Pages that no other holds go back to the pool, which never shrinks."""
        self._check("KVCache.free", "sequence", sequence)
        self._shorten(sequence, 0, "one of its sequences was freed")
        sequence._ledger = None

    @never_traced
    def extend(self, sequences: Iterable[Sequence], counts: Integers) -> Step:
        """Reserves `counts[i]` new tokens in `sequences[i]`, and returns the step that stores them.

        It waits for the device only if the pool has to grow.

        Raises:
            MemoryError: The tokens need more than `max_pages` pages, or more memory than the device has.
        """
        members, sizes = self._checked_batch(sequences, counts)
        copiers = self._copiers(members, sizes)
        demands = [
            self._pages_for(member._length + size) - len(member._pages) + (member in copiers)
            for member, size in zip(members, sizes, strict=True)
        ]
        self._reserve(sum(demands))

        # Only free pages are written here, so a failure changes no sequence.
        fresh = self._ledger.peek(sum(demands))
        tables: list[Pages] = []
        copies: defaultdict[int, list[int]] = defaultdict(list)
        for member, demand, end in zip(members, demands, itertools.accumulate(demands), strict=True):
            kept = member._pages
            if member in copiers:
                copies[int(kept[-1])].append(int(fresh[end - demand]))
                kept = kept[:-1]
            tables.append(np.concatenate((kept, fresh[end - demand : end])) if demand else kept)
        if copies:
            self._pool.copy(copies)
        batch = self._batch(members, sizes, tables)

        self._end_step("a later extend")
        self._ledger.take(len(fresh))
        for source, targets in copies.items():
            self._ledger.holders[source] -= len(targets)
        self._starts = {member: member._length for member in members}
        for member, size, table in zip(members, sizes, tables, strict=True):
            member._pages, member._length = table, member._length + size
        gaps = (gap for member, size in zip(members, sizes, strict=True) if size for gap in member._gaps)
        unreadable = frozenset(layer for _, layers in gaps for layer in layers)
        self._step = Step(self._pool, self._format, batch._replace(unreadable=unreadable), self._spare_plans)
        return self._step

    def reserve(self, pages: int) -> None:
        """Grows the pool at once, so that `pages` more pages fit without another move."""
        self._reserve(integer("KVCache.reserve", "pages", pages, 0))

    def _check(self, call: str, name: str, sequence: object) -> None:
        if not isinstance(sequence, Sequence):
            raise TypeError(f"{call}: {name} is {sequence!r}, expected a sequence from create or fork")
        if sequence._ledger is None:
            raise ValueError(f"{call}: {name} has been freed")
        if sequence._ledger is not self._ledger:
            raise ValueError(f"{call}: {name} belongs to another cache")

    def _checked_batch(
        self, sequences: Iterable[Sequence], counts: Integers
    ) -> tuple[list[Sequence], list[int]]:
        call = "KVCache.extend"
        try:
            each = iter(sequences)
        except TypeError:
            raise TypeError(f"{call}: sequences is {sequences!r}, expected a list of sequences") from None
        members = list(each)
        sizes: list[int] = _counts(f"{call}: ", "counts", counts).tolist()
        if len(sizes) != len(members):
            raise ValueError(
                f"{call}: counts has {len(sizes)} entries, expected {len(members)} like sequences"
            )
        places: dict[Sequence, int] = {}
        for place, (member, size) in enumerate(zip(members, sizes, strict=True)):
            self._check(call, f"sequences[{place}]", member)
            integer(call, f"counts[{place}]", size, 0, INT32_MAX - member._length)
            if places.setdefault(member, place) != place:
                raise ValueError(f"{call}: sequences[{place}] repeats sequences[{places[member]}]")
        return members, sizes

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._pool.page_size)

    def _copiers(self, members: list[Sequence], sizes: list[int]) -> set[Sequence]:
        """Those that write into a shared page. If all its holders do, the last one keeps it."""
        copiers = set()
        leavers: Counter[int] = Counter()
        for member, size in zip(members, sizes, strict=True):
            if size > 0 and member._length % self._pool.page_size != 0:
                page = int(member._pages[-1])
                if self._ledger.holders[page] - leavers[page] > 1:
                    leavers[page] += 1
                    copiers.add(member)
        return copiers

    def _reserve(self, pages: int) -> None:
        """Makes sure that `pages` pages are free."""
        needed = self._ledger.used + pages
        if needed > self._max_pages:
            raise MemoryError(
                f"KVCache.extend: the new tokens need {pages} more pages beside the {self._ledger.used} "
                f"in use, but max_pages is {self._max_pages}"
            )
        if needed <= self._ledger.capacity:
            return
        # Half as much again keeps the cost of moving linear. Short of memory, the exact size may still fit.
        for capacity in (min(needed + needed // 2, self._max_pages), needed):
            try:
                self._pool.grow(capacity, self._ledger.holders > 0)
            except MemoryError:
                continue
            self._ledger.grow(capacity)
            return
        raise MemoryError(f"KVCache.extend: {self._pool.device} has too little memory for {needed} pages")

    def _batch(self, members: list[Sequence], sizes: list[int], tables: list[Pages]) -> Batch:
        page_size = self._pool.page_size
        indptr = np.cumsum([0, *map(len, tables)])
        indices = np.concatenate([_NO_PAGES, *tables])
        counts = np.array(sizes, np.int64)
        lengths = np.array([member._length for member in members], np.int64) + counts
        owners = np.repeat(np.arange(len(members)), counts)
        positions = np.arange(len(owners)) + (lengths - np.cumsum(counts))[owners]
        pages = indices[indptr[owners] + positions // page_size].astype(np.int64)
        slots = self._pool.slots(pages * page_size + positions % page_size)
        # A sequence with no new token reads nothing, so it is planned as empty.
        table = PageTable(indptr, indices, np.where(counts > 0, lengths, 0), page_size)
        return Batch(table, sizes, slots, frozenset())

    def _shorten(self, sequence: Sequence, length: int, cause: str) -> None:
        if sequence in self._starts:
            self._end_step(cause)
        kept = self._pages_for(length)
        self._ledger.release(sequence._pages[kept:])
        sequence._pages, sequence._length = sequence._pages[:kept], length
        sequence._gaps = tuple(gap for gap in sequence._gaps if gap[0] < length)

    def _end_step(self, cause: str) -> None:
        """Makes the live step stale, and notes the slots that it leaves holding garbage."""
        step = self._step
        if step is None:
            return
        if unstored := frozenset(step._unstored):
            for member, start in self._starts.items():
                # An earlier gap in the same layers already covers this one.
                if start < member._length and not any(unstored <= layers for _, layers in member._gaps):
                    member._gaps += ((start, unstored),)
        step._ended_by = cause
        self._spare_plans = step._plans or step._spare_plans
        step._plans, step._spare_plans = {}, {}
        self._step, self._starts = None, {}
