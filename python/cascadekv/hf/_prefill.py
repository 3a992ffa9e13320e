"""Prefills rows of tokens as a trie, so that a prefix which several rows share is computed once.

A forward pass takes nodes until it has its budget of tokens, from as many levels of the trie as that needs.
An image is a node of its own, and has a pass of its own.
"""

from collections import defaultdict, deque
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from cascadekv import PageTable

from ._layout import PAGE_SIZE
from ._memory import Memory
from ._paged import PagedPass, handed_over
from ._runner import Runner
from ._store import Row
from ._transfers import after_page_copies, upload

#: Tokens in one forward pass, which bounds its activations.
_CHUNK_TOKENS = {"cpu": 1024, "cuda": 8192}


class _Node(NamedTuple):
    """`members` are the rows that agree up to `end`. `row` holds their tokens up to `start`."""

    row: Row
    members: list[int]
    start: int
    end: int


def prefill_rows(
    runner: Runner, root: Row, rows: list[torch.Tensor], chunk_tokens: int | None = None
) -> list[Row]:
    """For each tensor of host tokens, a new row that holds `root` and then those."""
    trie = _Trie(runner, [row.numpy() for row in rows])
    return trie.prefill([_Node(root, list(range(len(rows))), 0, 0)], chunk_tokens)


def prefill_unremembered(runner: Runner, memory: Memory, prompts: list[NDArray[np.int64]]) -> list[Row]:
    """A row for each prompt. Only what `memory` lacks is computed, and then remembered."""
    # Trimming later would cut a prompt off from its first pages, and it could not be remembered.
    runner.store.trim(sum(len(prompt) // PAGE_SIZE + 3 for prompt in prompts))
    memory.start_round()
    trie, roots = _RememberingTrie(runner, prompts, memory), dict[bytes, _Node]()
    for member, prompt in enumerate(prompts):
        found, paged = memory.recall(prompt)
        length = runner.store.length(found)
        found.shift = runner.images.shift_of(prompt[:length])
        roots.setdefault(prompt[:length].tobytes(), _Node(found, [], length, length)).members.append(member)
        if paged > length:  # It parts from an earlier prompt here, where no state was kept.
            trie.stops[member].add(paged)
    rows = trie.prefill(list(roots.values()), None)
    for row, prompt in zip(rows, prompts, strict=True):
        runner.store.remember(row, prompt)
    return rows


class _Trie:
    def __init__(self, runner: Runner, rows: list[NDArray[np.int64]]) -> None:
        self._runner = runner
        self._store = runner.store
        self._rows = rows
        #: Nodes whose parents have been taken, and those of the current pass, which must keep their pages.
        self._ready = deque[_Node]()
        self._taken: list[_Node] = []
        self._finished: dict[int, Row] = {}

    def prefill(self, roots: list[_Node], chunk_tokens: int | None) -> list[Row]:
        room = chunk_tokens or _CHUNK_TOKENS[self._runner.model.device.type]
        try:
            for root in roots:
                self._branch(root)
            while self._ready:
                self._taken = []
                self._make_room(room // PAGE_SIZE)
                self._run_pass(room)
        except BaseException:
            # The traceback would keep these alive, and with them the memory of a call that failed.
            for row in {*(node.row for node in (*self._ready, *self._taken)), *self._finished.values()}:
                self._store.free(row)
            raise
        return [self._finished[row] for row in range(len(self._rows))]

    def _make_room(self, pass_pages: int) -> None:
        # Growing the pool once for all that is ready saves moving it for each pass.
        pages = sum((node.end - node.start) // PAGE_SIZE for node in self._ready)
        self._store.trim(min(pages, pass_pages) + 1)
        self._store.reserve(pages, before_trim=pass_pages)

    def _run_pass(self, room: int) -> None:
        if self._store.layout.states or self._is_image(self._ready[0]):
            level, room = self._take_alike(room), 0
        else:
            level, room = self._take(room)
        # Only `Step.attend` fits float8 scales, and a step has one level.
        if room == 0 or self._store.is_fitting_scales or all(len(node.members) == 1 for node in level):
            self._runner.prefill([node.row for node in level], [self._tokens(node) for node in level])
            for node in level:
                self._computed(node)
                self._branch(node)
            return
        levels = _Levels(self._runner)
        while level:
            levels.add([node.row for node in level], [self._tokens(node) for node in level])
            for node in level:
                levels.note_forks(node.row, self._branch(node))
            level, room = self._take(room)
        levels.run()

    def _take(self, room: int) -> tuple[list[_Node], int]:
        """The ready text that fits in `room` tokens, the last node perhaps cut short, and the room left."""
        level = []
        while self._ready and room > 0 and not self._is_image(self._ready[0]):
            node = self._ready.popleft()
            level.append(node._replace(end=min(node.end, node.start + room)))
            room -= level[-1].end - node.start
        self._taken += level
        return level, room

    def _take_alike(self, room: int) -> list[_Node]:
        """An image, or else the nodes that are nearly the longest, all cut to the same length.

        Each is left with less than half of the longest, so a level takes a pass for each bit of its length.
        """
        if self._is_image(self._ready[0]):
            self._taken = [self._ready.popleft()]
            return self._taken
        lengths = [0 if self._is_image(node) else min(node.end - node.start, room) for node in self._ready]
        least = 1 << (max(lengths).bit_length() - 1)
        chosen = [place for place, length in enumerate(lengths) if length >= least]
        chosen = chosen[: room // min(lengths[place] for place in chosen)]
        length, nodes = min(lengths[place] for place in chosen), list(self._ready)
        self._taken = [nodes[place]._replace(end=nodes[place].start + length) for place in chosen]
        self._ready = deque(nodes[place] for place in sorted({*range(len(nodes))} - {*chosen}))
        return self._taken

    def _computed(self, node: _Node) -> None:
        """Called after a pass of one level, which every image and every model with a state has."""

    def _branch(self, parent: _Node) -> list[Row]:
        """Makes ready what follows a node, and returns the rows of those children."""
        by_token = defaultdict(list)
        for member in parent.members:
            if len(self._rows[member]) == parent.end:
                self._finished[member] = self._runner.fork(parent.row)
            else:
                by_token[self._rows[member][parent.end]].append(member)
        forks = self._store.fork(parent.row, len(by_token))
        for fork, group in zip(forks, by_token.values(), strict=True):
            self._ready.append(_Node(fork, group, parent.end, self._end_of(group, parent.end)))
        return forks

    def _end_of(self, members: list[int], start: int) -> int:
        """Where the rows part, or turn from text to an image or back."""
        length = _common_length([self._rows[member][start:] for member in members])
        is_image = self._rows[members[0]][start : start + length] < 0
        return start + (int(np.argmax(is_image != is_image[0])) or length)

    def _is_image(self, node: _Node) -> bool:
        return bool(self._rows[node.members[0]][node.start] < 0)

    def _tokens(self, node: _Node) -> NDArray[np.int64]:
        return self._rows[node.members[0]][node.start : node.end]


class _RememberingTrie(_Trie):
    """Leaves a checkpoint after each image, and with a recurrent state wherever rows part or end."""

    def __init__(self, runner: Runner, rows: list[NDArray[np.int64]], memory: Memory) -> None:
        super().__init__(runner, rows)
        self._memory = memory
        #: By row: the lengths at which its state is wanted.
        self.stops = [set[int]() for _ in rows]

    def _make_room(self, pass_pages: int) -> None:
        """The pool is fixed, and the rows were admitted to it."""

    def _end_of(self, members: list[int], start: int) -> int:
        end = super()._end_of(members, start)
        if self._store.layout.states:
            self.stops[members[0]].add(end)
            end = min(stop for member in members for stop in self.stops[member] if stop > start)
        return end

    def _computed(self, node: _Node) -> None:
        if self._is_image(node) or any(node.end in self.stops[member] for member in node.members):
            self._memory.checkpoint(node.row, self._rows[node.members[0]][: node.end])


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
        #: For each level, each group's table and slots.
        self._tables: list[list[PageTable]] = []
        self._slots: list[NDArray[np.int64]] = []
        self._tokens: list[NDArray[np.int64]] = []
        self._positions: list[int] = []
        #: For each token that is stored twice: itself, a later token of that page, and their distance.
        self._copies: list[tuple[int, int, int]] = []
        #: By row: the tokens of this pass that lie in its last page, if that is partly filled.
        self._in_last_page: dict[Row, list[int]] = {}

    def add(self, rows: list[Row], tokens: list[NDArray[np.int64]]) -> None:
        store, counts = self._runner.store, list(map(len, tokens))
        store.reserve(0)  # Keeps the pool from shrinking, which would renumber the pages.
        tables, slots = handed_over(store.extend(rows, counts))
        self._tables.append(tables)
        self._slots.append(slots)
        self._tokens += tokens
        for row, count, length in zip(rows, counts, tables[0].lengths.tolist(), strict=True):
            first, inherited = len(self._positions), self._in_last_page.get(row, [])
            self._positions += range(row.shift + length - count, row.shift + length)
            self._copies += [(token, first, len(inherited) - place) for place, token in enumerate(inherited)]
            own = [*inherited, *range(first, first + count)]
            self._in_last_page[row] = own[max(0, len(own) - length % PAGE_SIZE) :]

    def note_forks(self, parent: Row, forks: list[Row]) -> None:
        self._in_last_page.update(dict.fromkeys(forks, self._in_last_page[parent]))

    def run(self) -> None:
        store, slots = self._runner.store, np.hstack(self._slots)
        tables = [_joined(levels) for levels in zip(*self._tables, strict=True)]
        inputs = upload(np.vstack([np.concatenate(self._tokens), self._positions, slots]), store.device)
        copies = None
        if self._copies:
            tokens, neighbours, distances = np.array(self._copies).T
            copied = upload(
                np.ascontiguousarray(np.vstack([tokens, slots[:, neighbours] - distances])), store.device
            )
            copies = copied[0], copied[1:]
        with after_page_copies(store.device):
            paged = PagedPass(store.pool(), tables, inputs[2:], copies, list(map(len, self._tokens)))
            store.layout.forward(
                self._runner.model, paged.attend, inputs[:1], inputs[1:2], [], is_prefill=True
            )


def _joined(tables: tuple[PageTable, ...]) -> PageTable:
    page_counts = np.concatenate([np.diff(table.indptr) for table in tables])
    return PageTable(
        np.concatenate([[0], page_counts.cumsum()]),
        np.concatenate([table.indices for table in tables]),
        np.concatenate([table.lengths for table in tables]),
        PAGE_SIZE,
    )
