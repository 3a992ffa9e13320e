"""Prefills rows of tokens as a trie, so that a prefix which several rows share is computed once."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch

from cascadekv import Sequence

from ._runner import PAGE_SIZE, Runner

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
    return _prefill(runner, [_Node(root, list(range(len(rows))), 0, 0)], rows, chunk_tokens)


def prefill_unremembered(runner: Runner, rows: list[torch.Tensor]) -> list[Sequence]:
    """A sequence for each row. Only what the cache does not remember is computed, and then remembered."""
    roots: dict[bytes, _Node] = {}
    for member, row in enumerate(rows):
        found = runner.cache.create(row)
        length = runner.cache.length(found)
        roots.setdefault(row[:length].numpy().tobytes(), _Node(found, [], length, length)).members.append(
            member
        )
    sequences = _prefill(runner, list(roots.values()), rows, None)
    for sequence, row in zip(sequences, rows, strict=True):
        runner.cache.remember(sequence, row)
    return sequences


def _prefill(
    runner: Runner, roots: list[_Node], rows: list[torch.Tensor], chunk_tokens: int | None
) -> list[Sequence]:
    chunk_tokens = chunk_tokens or _CHUNK_TOKENS[runner.model.device.type]
    finished: dict[int, Sequence] = {}

    def children(parent: Sequence, members: list[int], start: int) -> Iterator[_Node]:
        by_token = defaultdict(list)
        for member in members:
            if len(rows[member]) == start:
                finished[member] = runner.fork(parent)
            else:
                by_token[int(rows[member][start])].append(member)
        for group in by_token.values():
            end = start + _common_length([rows[member][start:] for member in group])
            yield _Node(runner.fork(parent), group, start, end)

    level = [child for root in roots for child in children(root.sequence, root.members, root.end)]
    try:
        while level:
            # Growing the pool once for the level saves moving it for each chunk.
            runner.cache.reserve(sum((node.end - node.start) // PAGE_SIZE for node in level))
            for chunk in _chunks(level, chunk_tokens):
                tokens = [rows[node.members[0]][node.start : node.end] for node in chunk]
                runner.prefill([node.sequence for node in chunk], tokens)
            level = [child for node in level for child in children(node.sequence, node.members, node.end)]
    except BaseException:
        # The traceback would keep these alive, and with them the memory of a call that failed.
        for sequence in (*(node.sequence for node in level), *finished.values()):
            runner.cache.free(sequence)
        raise
    return [finished[row] for row in range(len(rows))]


def _common_length(rows: list[torch.Tensor]) -> int:
    length = min(map(len, rows))
    for row in rows[1:]:
        differences = (row[:length] != rows[0][:length]).nonzero()
        if len(differences) > 0:
            length = int(differences[0])
    return length


def _chunks(level: list[_Node], limit: int) -> Iterator[list[_Node]]:
    """Cuts the nodes, laid end to end, every `limit` tokens."""
    chunk, room = [], limit
    for node in level:
        start = node.start
        while start < node.end:
            end = min(node.end, start + room)
            chunk.append(node._replace(start=start, end=end))
            start, room = end, room - (end - start)
            if room == 0:
                yield chunk
                chunk, room = [], limit
    if chunk:
        yield chunk
