"""Continuous batching: arrivals, chunked prefill, forks and speculative trees, all through one plan.

python examples/serving_loop.py [--device cuda]

On CUDA the layers are captured in one graph, which every step replays. Random q, k and v stand in for a
model, and every output is checked against the float64 reference on the request's own dense history.
"""

import argparse
import random
import sys
from collections import Counter
from dataclasses import dataclass, field, replace

import cascadekv
import torch

LAYERS, Q_HEADS, KV_HEADS, DIM = 2, 8, 2, 64
PAGES, PAGE_SIZE = 512, 16
CAPACITY = cascadekv.Capacity(requests=16, rows=192, table_entries=16 * 64)
CHUNK = 96  # Prompt tokens in one step. The other rows hold a tree for every request.
#: A speculative tree: the parent of each token. The first is certain, and the others are drafts.
PARENTS = (-1, 0, 0, 1, 2, 3)
TOLERANCE = 1e-3


def path_to(token: int) -> list[int]:
    return [] if token < 0 else [*path_to(PARENTS[token]), token]


TREE_MASK = torch.tensor(
    [[key in path_to(query) for key in range(len(PARENTS))] for query in range(len(PARENTS))]
)


@dataclass(eq=False)
class Request:
    prompt: int
    total: int
    samples: int
    pages: list[int] = field(default_factory=list)
    #: K and V `[layers, tokens, 2 * kv_heads, dim]`. Only the check reads them.
    history: torch.Tensor = field(default_factory=lambda: torch.zeros(LAYERS, 0, 2 * KV_HEADS, DIM).half())

    @property
    def length(self) -> int:
        return self.history.shape[1]


class Engine:
    def __init__(self, device: str) -> None:
        self.running: list[Request] = []
        self.ref_counts: Counter[int] = Counter()
        # A graph replays on fixed addresses, so these have the rows of the capacity and are filled in place.
        self.pool = torch.zeros(LAYERS, 2, PAGES, PAGE_SIZE, KV_HEADS, DIM, device=device).half()
        self.qkv = torch.zeros(LAYERS, CAPACITY.rows, Q_HEADS + 2 * KV_HEADS, DIM, device=device).half()
        self.out = torch.zeros(LAYERS, CAPACITY.rows, Q_HEADS, DIM, device=device).half()
        self.slots = torch.full([CAPACITY.rows], -1, device=device)
        self.mask = torch.ones(CAPACITY.rows, len(PARENTS), dtype=torch.bool, device=device)
        self.plan = cascadekv.plan(
            cascadekv.PageTable([0], [], [], PAGE_SIZE),
            q_heads=Q_HEADS,
            kv_heads=KV_HEADS,
            head_dim=DIM,
            dtype="float16",
            device=device,
            causal=True,
            capacity=CAPACITY,
        )
        self.run_layers = self.layers
        if device == "cuda":
            self.layers()  # A first call loads the kernels.
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self.layers()
            self.run_layers = graph.replay

    def layers(self) -> None:
        for (k_pages, v_pages), qkv, out in zip(self.pool, self.qkv, self.out, strict=True):
            q, k, v = torch.split(qkv, [Q_HEADS, KV_HEADS, KV_HEADS], 1)
            cascadekv.append_kv(k_pages, v_pages, k, v, self.slots)
            self.plan.run(q, k_pages, v_pages, mask=self.mask, out=out)

    def step(self, counts: list[int], qkv: torch.Tensor) -> torch.Tensor:
        """Attends with `counts[i]` new tokens of each running request. `keep` commits those accepted."""
        slots: list[int] = []
        mask = torch.ones(self.mask.shape, dtype=torch.bool)
        for request, count in zip(self.running, counts, strict=True):
            if count == len(PARENTS) and request.length >= request.prompt:
                mask[len(slots) : len(slots) + count] = TREE_MASK  # It covers a request's last keys.
            slots += self.reserve(request, count)
        self.slots.copy_(torch.tensor(slots + [-1] * (CAPACITY.rows - len(slots))))
        self.mask.copy_(mask)
        self.qkv[:, : len(slots)] = qkv

        width = max(len(request.pages) for request in self.running)
        blocks = [request.pages + [-1] * (width - len(request.pages)) for request in self.running]
        lengths = [request.length + count for request, count in zip(self.running, counts, strict=True)]
        self.plan.update(cascadekv.PageTable.from_block_table(blocks, lengths, PAGE_SIZE), counts)
        self.run_layers()
        return self.out[:, : len(slots)].cpu()

    def keep(self, request: Request, kv: torch.Tensor, tokens: list[int]) -> None:
        """Commits the accepted tokens of a step. Those of a tree are stored again, without the gaps."""
        kv = kv[:, tokens]
        if tokens != list(range(len(tokens))):
            slots = torch.tensor(self.reserve(request, len(tokens)), device=self.pool.device)
            for pages, moved in zip(self.pool, kv.to(self.pool.device), strict=True):
                cascadekv.append_kv(pages[0], pages[1], moved[:, :KV_HEADS], moved[:, KV_HEADS:], slots)
        request.history = torch.cat([request.history, kv], 1)

    def reserve(self, request: Request, count: int) -> list[int]:
        """The slots of the next `count` tokens."""
        while len(request.pages) * PAGE_SIZE < request.length + count:
            request.pages.append(self.new_page())
        positions = range(request.length, request.length + count)
        return [request.pages[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for at in positions]

    def fork(self, parent: Request) -> None:
        """Equal page ids are all that the plan needs to share a prefix. A partly filled page is copied."""
        pages = parent.pages[: parent.length // PAGE_SIZE]
        self.ref_counts.update(pages)
        if parent.length % PAGE_SIZE:
            pages.append(self.new_page())
            self.pool[:, :, pages[-1]] = self.pool[:, :, parent.pages[len(pages) - 1]]
        self.running.append(replace(parent, samples=1, pages=pages, total=parent.total + random.randrange(8)))

    def finish(self, request: Request) -> None:
        self.running.remove(request)
        self.ref_counts.subtract(request.pages)

    def new_page(self) -> int:
        page = next(page for page in range(PAGES) if self.ref_counts[page] == 0)
        self.ref_counts[page] = 1
        return page


def error_of(request: Request, qkv: torch.Tensor, out: torch.Tensor, is_tree: bool) -> float:
    """The worst relative error of any vector. A tree's token must see its ancestors and no other draft."""
    worst = 0.0
    for rows in map(path_to, range(len(PARENTS))) if is_tree else [list(range(qkv.shape[1]))]:
        kv = torch.cat([request.history, qkv[:, rows, Q_HEADS:]], 1)
        arrays = qkv[:, rows, :Q_HEADS], kv[:, :, :KV_HEADS], kv[:, :, KV_HEADS:]
        expected = torch.from_numpy(cascadekv.reference.attention(*arrays, causal=True))
        worst = max(
            worst, float(((out[:, rows] - expected).norm(dim=-1) / expected.norm(dim=-1)).max().nan_to_num(1))
        )
    return worst


def schedule(running: list[Request]) -> list[int]:
    """Prompts share one chunk, oldest first. The other requests decode, with a tree or without."""
    counts, room = [], CHUNK
    for request in running:
        if request.length < request.prompt:
            counts.append(min(room, request.prompt - request.length))
            room -= counts[-1]
        else:
            counts.append(random.choice([1, 1, len(PARENTS)]))
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--requests", type=int, default=6)
    arguments = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    prompts = [random.randrange(100, 600) for _ in range(arguments.requests)]
    waiting = [
        Request(prompt, prompt + random.randrange(4, 12), random.choice([1, 4, 8])) for prompt in prompts
    ]

    engine, worst = Engine(arguments.device), 0.0
    totals: Counter[str] = Counter()
    while waiting or engine.running:
        room = CAPACITY.requests - sum(request.samples for request in engine.running)
        if waiting and waiting[0].samples <= room and (not engine.running or random.random() < 0.4):
            engine.running.append(waiting.pop(0))
        counts = schedule(engine.running)
        qkv = torch.randn(LAYERS, sum(counts), Q_HEADS + 2 * KV_HEADS, DIM).half()
        out = engine.step(counts, qkv)
        found = engine.plan.describe()
        totals.update(steps=1, read=found.bytes_read, unshared=found.bytes_read_unshared)

        parts = zip(
            list(engine.running),
            torch.split(qkv, counts, 1),
            torch.split(out, counts, 1),
            counts,
            strict=True,
        )
        for request, new, result, count in parts:
            if count == 0:
                continue
            is_prompt = request.length < request.prompt
            is_tree = count > 1 and not is_prompt
            worst = max(worst, error_of(request, new, result, is_tree))
            engine.keep(
                request, new[:, :, Q_HEADS:], path_to(random.randrange(count)) if is_tree else [*range(count)]
            )
            totals.update(chunks=is_prompt, trees=is_tree)
            while request.length == request.prompt and request.samples > 1:
                request.samples -= 1
                engine.fork(request)
                totals.update(forks=1)
            if request.length >= request.total:
                engine.finish(request)

    print(", ".join(f"{totals[name]} {name}" for name in ("steps", "chunks", "forks", "trees")))
    print(f"read {totals['read'] / 1e6:.1f} MB a layer; unshared, {totals['unshared'] / 1e6:.1f} MB")
    print(f"worst relative error {worst:.1e}: {'ok' if worst <= TOLERANCE else 'MISMATCH'}")
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
