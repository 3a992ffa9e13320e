"""The part of the vLLM back end that needs no vLLM, on batches shaped as vLLM pads them."""

import math

import cascadekv as ck
import pytest
import torch
from cascadekv.vllm._plans import Batch, LayerKind, Planner
from cascadekv.vllm._workspace import reserve_workspace
from support.accuracy import expect_attention
from support.streams import delay

pytestmark = pytest.mark.default_kernels

PAGES, PAGE_SIZE, WIDTH, MAX_REQUESTS = 200, 16, 48, 8
FULL = LayerKind(8, 2, 64, torch.bfloat16, torch.bfloat16, None)
WINDOWED = FULL._replace(window=40)


class Engine:
    """vLLM's side: a pool with K and V side by side, and a table that stays at one address."""

    def __init__(self, data):
        self.data = data
        self.planner = Planner([FULL, WINDOWED, FULL], PAGE_SIZE, torch.device(data.device))
        pool = data.normal(PAGES, PAGE_SIZE, 2, 128, dtype="bfloat16").transpose(1, 2)
        self.pages = pool[..., :64], pool[..., 64:]

    def batch(self, q_lens, padded_requests=None, padded_rows=None, causal=True):
        """Requests with a common prefix. Those that pad the batch have stale lengths and pages."""
        spare = (padded_requests or len(q_lens)) - len(q_lens)
        blocks = self.data.rng.integers(PAGES, size=(len(q_lens) + spare, WIDTH))
        blocks[:, :32] = blocks[0, :32]
        blocks[len(q_lens) :] = 10**6
        lengths = self.data.rng.integers(33 * PAGE_SIZE, 40 * PAGE_SIZE, len(blocks))
        self.table = ck.PageTable.from_block_table(blocks[: len(q_lens)], lengths[: len(q_lens)], PAGE_SIZE)
        self.options = {"q_lens": q_lens, "causal": causal}
        return Batch(
            self.data.tensor(blocks, "int32"),
            self.data.tensor(lengths, "int32"),
            int(lengths.max()),
            torch.tensor([0, *q_lens, *[0] * spare]).cumsum(0),
            padded_rows or sum(q_lens),
            causal,
        )

    def buffers(self, rows):
        q = self.data.normal(rows, 8, 64, dtype="bfloat16")
        return q, {kind: self.data.nan_state(q.shape, q.dtype) for kind in (FULL, WINDOWED)}

    def forward(self, step, q, outs):
        for kind, out in outs.items():
            out = ck.State(out.out[: step.rows], out.lse[: step.rows])
            step.plans[kind].run(q[: step.rows], *self.pages, layout="HND", return_lse=True, out=out)

    def capture(self, requests, q_len):
        """Returns the graph's buffers and its replay. On the CPU, that runs the captured plans again."""
        batch = self.batch([q_len] * requests)
        self.planner.expect_capture(batch.padded_rows, MAX_REQUESTS, WIDTH)
        step, (q, outs) = self.planner.step(batch), self.buffers(requests * q_len)
        if self.data.device == "cpu":
            return q, outs, lambda: self.forward(step, q, outs)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self.forward(step, q, outs)
        return q, outs, graph.replay

    def check(self, q, outs):
        rows, (k, v) = sum(self.options["q_lens"]), self.pages
        for kind, out in outs.items():
            expected = expect_attention(
                q[:rows], k, v, self.table, layout="HND", window=kind.window, **self.options
            )
            expected.check(ck.State(out.out[:rows], out.lse[:rows]))

    def run(self, q_lens, **options):
        step, (q, outs) = self.planner.step(self.batch(q_lens, **options)), self.buffers(sum(q_lens) + 3)
        self.forward(step, q, outs)
        self.check(q, outs)
        return step


def test_steps_of_any_mix_share_one_plan_for_each_kind_of_layer(data):
    engine = Engine(data)
    steps = [engine.run(q_lens) for q_lens in ([70], [1, 1, 33, 4], [1] * 8)]
    assert all(step.plans == steps[0].plans and len(step.plans) == 2 for step in steps)
    root = steps[-1].plans[FULL].describe().nodes[0]
    assert (root.tokens, root.requests) == (32 * PAGE_SIZE, 8)


def test_causal_may_change_from_step_to_step(data):
    engine = Engine(data)
    for causal in (True, False, True, False):
        engine.run([5, 1, 40], causal=causal)


def test_a_window_that_would_have_to_hide_later_keys_is_refused(data):
    with pytest.raises(NotImplementedError, match=r"41 queries.*window of 40"):
        Engine(data).run([41], causal=False)


def test_graphs_of_several_sizes_follow_their_steps_between_eager_ones(data):
    engine = Engine(data)
    graphs = {shape: engine.capture(*shape) for shape in [(8, 1), (4, 3), (2, 1)]}
    for requests, size, q_len in [(8, 8, 1), (1, 2, 1), (3, 4, 3), (5, 8, 1), (4, 4, 3), (2, 2, 1)]:
        engine.run([1, 7])  # As many rows as a graph has.
        engine.run([20, 1, 1])
        q, outs, replay = graphs[size, q_len]
        for out in outs.values():
            out.out.fill_(math.nan)
        engine.planner.step(engine.batch([q_len] * requests, size, size * q_len))
        replay()
        engine.check(q, outs)


def test_a_graph_takes_requests_of_the_greatest_length(data):
    engine = Engine(data)
    batch = engine.batch([1] * 8)
    engine.planner.expect_capture(8, MAX_REQUESTS, WIDTH)
    longest = batch._replace(lengths=torch.full_like(batch.lengths, WIDTH * PAGE_SIZE), max_length=10**6)
    found = engine.planner.step(longest).plans[FULL].describe()
    assert found.bytes_read_unshared == 8 * WIDTH * PAGE_SIZE * 2 * 128 * 2


@pytest.mark.only_on("cuda")
def test_a_step_waits_for_the_table_that_the_gpu_is_still_writing(data):
    engine = Engine(data)
    batch = engine.batch([1] * 8)
    late = batch._replace(block_table=torch.zeros_like(batch.block_table))
    delay(50)
    late.block_table.copy_(batch.block_table)
    step, (q, outs) = engine.planner.step(late), engine.buffers(8)
    engine.forward(step, q, outs)
    engine.check(q, outs)


def deep_tree(device, requests, q_len):
    levels = requests.bit_length()
    blocks = [
        [level * requests + (one >> (levels - 1 - level)) for level in range(levels)]
        for one in range(requests)
    ]
    table = ck.PageTable.from_block_table(blocks, [levels * 4096] * requests, 4096)
    return ck.plan(table, **FULL._asdict(), device=device, q_lens=[q_len] * requests, causal=True)


@pytest.mark.parametrize(("requests", "q_len"), [(16, 4), (1024, 8)])
def test_the_reserved_workspace_covers_a_deep_tree_of_chunks(device, requests, q_len):
    reserve = reserve_workspace(WINDOWED, torch.device(device), requests * q_len)
    assert reserve is reserve_workspace(FULL, torch.device(device), requests * q_len)
    assert (
        0
        < deep_tree(device, requests, q_len).describe().workspace_bytes
        <= reserve.describe().workspace_bytes
    )


@pytest.mark.only_on("cuda")
def test_torch_counts_the_reserve_and_later_plans_add_nothing(device):
    reserve = reserve_workspace(FULL, torch.device(device), 8192)
    with_reserve = torch.cuda.memory_allocated()
    later = deep_tree(device, 1024, 8)
    assert torch.cuda.memory_allocated() == with_reserve
    size = reserve.describe().workspace_bytes
    del reserve, later
    assert torch.cuda.memory_allocated() <= with_reserve - size
