"""What `Plan.describe` returns."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

_MAX_LINES = 12


class Node(NamedTuple):
    """A run of keys that some requests have in common, or the private rest of one request."""

    parent: int
    """The index of an earlier node, or -1."""
    start: int
    """The position of its first key."""
    tokens: int
    requests: int
    splits: int
    """The parts that its keys are cut into. 0 if its children read it for themselves, or nobody sees it."""


@dataclass(frozen=True)
class Description:
    """The forest that a plan found and the work that it will do. Printing it gives a summary."""

    nodes: tuple[Node, ...]
    work_items: int
    partial_states: int
    """Float32 `[q_heads, dim]` states that a run writes and merges."""
    bytes_read: int
    """Of K and V in one run, a shared node counted once."""
    bytes_read_unshared: int
    """The same if each request read its own keys."""
    kernel: str = field(compare=False)
    """The kernel family that the last run took or, before one, the family planned for."""
    workspace_bytes: int
    """For the partial states. A run borrows it, so plans share it. With a capacity on CUDA, it is what a
    captured run takes."""

    def __str__(self) -> str:
        depths: list[int] = []
        for node in self.nodes:
            depths.append(0 if node.parent < 0 else depths[node.parent] + 1)
        kinds = Counter(
            (depth, node.tokens, node.requests, node.splits)
            for depth, node in zip(depths, self.nodes, strict=True)
        )
        lines = [
            f"depth {depth}: {_counted(count, 'node')} of {_counted(tokens, 'token')}, "
            + ("private" if requests == 1 else f"shared by {requests} requests")
            + (f", in {_counted(splits, 'split')}" if splits else ", no pass of its own")
            for (depth, tokens, requests, splits), count in sorted(kinds.items())
        ]
        if len(lines) > _MAX_LINES:
            lines[_MAX_LINES:] = [f"and {len(lines) - _MAX_LINES} more kinds of node"]
        lines.append(
            f"{_counted(self.work_items, 'work item')}, {_counted(self.partial_states, 'partial state')}, "
            f"on the {self.kernel} kernel"
        )
        lines.append(
            f"reads {self.bytes_read / 1e6:,.1f} MB of K and V, "
            f"against {self.bytes_read_unshared / 1e6:,.1f} MB without sharing"
        )
        return "\n".join(lines)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
