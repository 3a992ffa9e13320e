"""Prefills rows of tokens as a trie, so that a prefix which several rows share is computed once.

A forward pass takes nodes until it has its budget of tokens, from as many levels of the trie as that needs.
"""

from collections import defaultdict, deque
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from cascadekv import PageTable, Sequence

from ._paged import PagedPass, pool_tensors
from ._runner import PAGE_SIZE, Runner
from ._transfers import after_page_copies, upload

#: Tokens in one forward pass, which bounds its activations.
_CHUNK_TOKENS = {"cpu": 1024, "cuda": 8192}


class _Node(NamedTuple):
    """`members` are the rows that agree up to `end`. `sequence` holds their tokens up to `start`."""

    sequence: Sequence
    members: list[int]
    start: int
    end: int


def prefill_rows(
    runner: Runner, root: Sequence, rows: list[torch.Tensor], chunk_tokens: int | None = None
) -> list[Sequence]:
    """For each row of host tokens, a new sequence that holds `root` and then the row."""
    return _Trie(runner, rows).prefill([_Node(root, list(range(len(rows))), 0, 0)], chunk_tokens)


def prefill_unremembered(runner: Runner, rows: list[torch.Tensor]) -> list[Sequence]:
    """A sequence for each row. Only what the cache does not remember is computed, and then remembered."""
    roots: dict[bytes, _Node] = {}
    for member, row in enumerate(rows):
        found = runner.cache.create(row)
        length = runner.cache.length(found)
        root = roots.setdefault(row[:length].numpy().tobytes(), _Node(found, [], length, length))
        root.members.append(member)
    sequences = _Trie(runner, rows).prefill(list(roots.values()), None)
    for sequence, row in zip(sequences, rows, strict=True):
        runner.cache.remember(sequence, row)
    return sequences


class _Trie:
    def __init__(self, runner: Runner, rows: list[torch.Tensor]) -> None:
        self._runner = runner
        self._rows = [row.numpy() for row in rows]
        #: Nodes whose parents have been taken, and those of the current pass, which must keep their pages.
        self._ready = deque[_Node]()
        self._taken: list[_Node] = []
        self._finished: dict[int, Sequence] = {}

    def prefill(self, roots: list[_Node], chunk_tokens: int | None) -> list[Sequence]:
        cache = self._runner.cache
        try:
            for root in roots:
                self._branch(root)
            while self._ready:
                self._taken = []
                # Growing the pool once for all that is ready saves moving it for each pass.
                cache.reserve(sum((node.end - node.start) // PAGE_SIZE for node in self._ready))
                self._run_pass(chunk_tokens or _CHUNK_TOKENS[self._runner.model.device.type])
        except BaseException:
            # The traceback would keep these alive, and with them the memory of a call that failed.
            for sequence in {
                *(node.sequence for node in (*self._ready, *self._taken)),
                *self._finished.values(),
            }:
                cache.free(sequence)
            raise
        return [self._finished[row] for row in range(len(self._rows))]

    def _run_pass(self, room: int) -> None:
        level, room = self._take(room)
        # Only `Step.attend` fits float8 scales, and a step has one level.
        if room == 0 or self._runner.cache.is_fitting_scales or all(len(n.members) == 1 for n in level):
            tokens = [torch.from_numpy(self._tokens(node)) for node in level]
            self._runner.prefill([node.sequence for node in level], tokens)
            for node in level:
                self._branch(node)
            return
        levels = _Levels(self._runner)
        while level:
            levels.add([node.sequence for node in level], [self._tokens(node) for node in level])
            for node in level:
                levels.note_forks(node.sequence, self._branch(node))
            level, room = self._take(room)
        levels.run()

    def _take(self, room: int) -> tuple[list[_Node], int]:
        """The ready nodes that fit in `room` tokens, the last perhaps cut short, and the room left."""
        level = []
        while self._ready and room > 0:
            node = self._ready.popleft()
            level.append(node._replace(end=min(node.end, node.start + room)))
            room -= level[-1].end - node.start
        self._taken += level
        return level, room

    def _branch(self, parent: _Node) -> list[Sequence]:
        """Makes ready what follows a node, and returns the sequences of those children."""
        by_token = defaultdict(list)
        for member in parent.members:
            if len(self._rows[member]) == parent.end:
                self._finished[member] = self._runner.fork(parent.sequence)
            else:
                by_token[self._rows[member][parent.end]].append(member)
        forks = self._runner.cache.fork(parent.sequence, len(by_token))
        for fork, group in zip(forks, by_token.values(), strict=True):
            length = _common_length([self._rows[member][parent.end :] for member in group])
            self._ready.append(_Node(fork, group, parent.end, parent.end + length))
        return forks

    def _tokens(self, node: _Node) -> NDArray[np.int64]:
        return self._rows[node.members[0]][node.start : node.end]


def _common_length(rows: list[NDArray[np.int64]]) -> int:
    length = min(map(len, rows))
    for row in rows[1:]:
        if len(differences := np.flatnonzero(row[:length] != rows[0][:length])) > 0:
            length = int(differences[0])
    return length


class _Levels:
    """Several steps in one forward pass, each of which may continue forks of the steps before it.

    A layer stores all their keys before any attends, so a child reads its parent's. But a child's copy of a
    partly filled page is made before that. The parent's tokens in it are therefore stored in both places.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._tables: list[PageTable] = []
        self._tokens: list[NDArray[np.int64]] = []
        self._positions: list[int] = []
        self._slots: list[int] = []
        self._copied_rows: list[int] = []
        self._copied_slots: list[int] = []
        #: By sequence: the rows of this pass that lie in its last page, if that is partly filled.
        self._in_last_page: dict[Sequence, list[int]] = {}

    def add(self, sequences: list[Sequence], tokens: list[NDArray[np.int64]]) -> None:
        self._runner.cache.reserve(0)  # Keeps the pool from shrinking, which would renumber the pages.
        table, slots = self._runner.cache.extend(sequences, list(map(len, tokens))).hand_over()
        self._tables.append(table)
        self._tokens += tokens
        self._slots += slots.tolist()
        for sequence, count, length in zip(sequences, map(len, tokens), table.lengths.tolist(), strict=True):
            first, inherited = len(self._positions), self._in_last_page.get(sequence, [])
            self._positions += range(length - count, length)
            self._copied_rows += inherited
            self._copied_slots += range(self._slots[first] - len(inherited), self._slots[first])
            rows = [*inherited, *range(first, first + count)]
            self._in_last_page[sequence] = rows[max(0, len(rows) - length % PAGE_SIZE) :]

    def note_forks(self, parent: Sequence, forks: list[Sequence]) -> None:
        self._in_last_page.update(dict.fromkeys(forks, self._in_last_page[parent]))

    def run(self) -> None:
        runner, device = self._runner, self._runner.model.device
        page_counts = np.concatenate([np.diff(table.indptr) for table in self._tables])
        table = PageTable(
            np.concatenate([[0], page_counts.cumsum()]),
            np.concatenate([table.indices for table in self._tables]),
            np.concatenate([table.lengths for table in self._tables]),
            PAGE_SIZE,
        )
        ids, positions, slots = upload(
            np.stack([np.concatenate(self._tokens), self._positions, self._slots]), device
        )
        copies = None
        if self._copied_rows:
            copied = upload(np.array([self._copied_rows, self._copied_slots]), device)
            copies = copied[0], copied[1]
        pool, q_lens = pool_tensors(runner.cache, runner.model.layers), list(map(len, self._tokens))
        with after_page_copies(device):
            PagedPass(pool, runner.dtype, table, slots, copies, q_lens=q_lens).run(
                runner.model, ids[None], positions[None]
            )
