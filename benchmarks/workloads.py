"""The shapes that are timed, and the least work that each needs."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

DEFAULT_FILE = Path(__file__).with_name("workloads.json")


class Tier(NamedTuple):
    """One level of a forest: each node's tokens, and how many consecutive requests use it."""

    tokens: tuple[int, ...]
    requests: tuple[int, ...]


@dataclass(frozen=True)
class Workload:
    """A batch of requests, each a path from a root to its own leaf, with `q_len` causal queries."""

    q_heads: int
    kv_heads: int
    dim: int
    tiers: tuple[Tier, ...]
    q_len: int = 1
    page_size: int = 16
    narrower_v: int | None = None
    is_latent: bool = False
    """V is then the leading channels of K."""

    def __post_init__(self) -> None:
        if any(sum(tier.requests) != self.requests for tier in self.tiers):
            raise ValueError(f"every level must serve all {self.requests} requests")
        if any(tokens % self.page_size for tier in self.tiers[:-1] for tokens in tier.tokens):
            raise ValueError(f"a shared node must fill whole pages of {self.page_size} tokens")
        if min(self.tiers[-1].tokens) < self.q_len:
            raise ValueError(f"every leaf must hold its {self.q_len} queries")

    @staticmethod
    def regular(
        heads: Sequence[int],
        levels: Sequence[tuple[int, int | list[int]]],
        q_len: int = 1,
        page_size: int = 16,
        latent: bool = False,
    ) -> Workload:
        """A forest of equal fan-out, as workloads.json describes one."""
        requests = levels[-1][0]
        tiers = []
        for nodes, tokens in levels:
            cycle = [tokens] if isinstance(tokens, int) else tokens
            lengths = tuple(cycle[node % len(cycle)] for node in range(nodes))
            tiers.append(Tier(lengths, (requests // nodes,) * nodes))
        q_heads, kv_heads, dim, *v_dim = heads
        return Workload(
            q_heads, kv_heads, dim, tuple(tiers), q_len, page_size, v_dim[0] if v_dim else None, latent
        )

    @property
    def v_dim(self) -> int:
        return self.narrower_v or self.dim

    @property
    def requests(self) -> int:
        return len(self.tiers[-1].tokens)

    @property
    def rows(self) -> int:
        return self.requests * self.q_len

    @property
    def is_shared(self) -> bool:
        return len(self.tiers) > 1

    @property
    def kind(self) -> str:
        if self.is_shared:
            return "shared"
        return "unshared decode" if self.q_len == 1 else "prefill"

    @property
    def flat_tokens(self) -> int:
        """The sum of the requests' lengths."""
        return sum(tokens * users for tier in self.tiers for tokens, users in zip(*tier, strict=True))

    @property
    def flops(self) -> int:
        hidden = self.requests * self.q_len * (self.q_len - 1) // 2
        return 2 * (self.dim + self.v_dim) * self.q_heads * (self.q_len * self.flat_tokens - hidden)

    def unique_bytes(self, itemsize: int) -> int:
        """Every key and value once, the queries and the output."""
        tokens = sum(sum(tier.tokens) for tier in self.tiers)
        both = self.dim + self.v_dim
        stored = self.dim if self.is_latent else both
        return itemsize * (stored * tokens * self.kv_heads + both * self.rows * self.q_heads)

    def __str__(self) -> str:
        nodes = "-".join(str(len(tier.tokens)) for tier in self.tiers)
        return (
            f"{self.q_heads}/{self.kv_heads}x{self.dim}, nodes {nodes}, "
            f"length {self.flat_tokens // self.requests}, q {self.q_len}, page {self.page_size}"
        )


class MergeShape(NamedTuple):
    rows: int
    sets: int
    heads: int
    dim: int


def load_workloads(section: str, file: Path = DEFAULT_FILE) -> dict[str, Workload]:
    """The attention workloads of one section, such as "cuda" or "latent"."""
    specs = json.loads(file.read_text()).get(section, {})
    return {name: Workload.regular(**spec) for name, spec in specs.items()}


def load_merge_shapes(file: Path = DEFAULT_FILE) -> dict[str, MergeShape]:
    return {name: MergeShape(**spec) for name, spec in json.loads(file.read_text()).get("merge", {}).items()}
