"""Plans: reuse, update, describe and repeatable bits."""

import cascadekv as ck
import numpy as np
import pytest
import torch
from support import steps
from support.accuracy import same_bits

pytestmark = pytest.mark.also_on_vulkan


def run(plan, step, **options):
    return plan.run(*step.arrays, return_lse=True, out=step.data.nan_state(step.q.shape), **options)


def test_one_plan_serves_layers_with_other_data_and_options(data):
    step = steps.mixed(data)
    plan = step.plan(share="always")
    for options in ({}, {"softcap": 1.0, "mask": data.flags(len(step.q), 20)}, {"sinks": data.normal(8)}, {}):
        step.q, step.k, step.v = data.normal(*step.q.shape), step.v, step.k
        step.expect(**options).check(run(plan, step, **options))


@pytest.mark.parametrize("share", steps.SHARES)
def test_update_to_larger_smaller_and_empty_steps(data, share):
    options = {"causal": True, "window": 400}
    plan = steps.shared_prefix(data, 32, [1, 2], **options).plan(share=share)
    for step in (
        steps.mixed(data, **options),
        steps.shared_prefix(data, 512, range(30), **options),
        steps.forest(data, [], [], **options),
        steps.shared_prefix(data, 0, [9], **options),
    ):
        plan.update(step.table, step.planning.get("q_lens"))
        result = run(plan, step)
        step.expect().check(result)
        assert same_bits(result, run(step.plan(share=share), step))


def test_failed_update_leaves_the_plan_working(data):
    step = steps.mixed(data)
    plan = step.plan(share="always")
    before, description = run(plan, step), plan.describe()
    for table, q_lens in (
        (ck.PageTable([0, 2], [0, 1], [33], 16), None),
        (ck.PageTable([0, 1, 3], [0, 1, -1], [16, 20], 16), None),
        (step.table, [1]),
    ):
        with pytest.raises(ValueError, match=r"^Plan\.update: "):
            plan.update(table, q_lens)
        assert plan.describe() == description
        assert same_bits(run(plan, step), before)


@pytest.mark.default_kernels
def test_table_is_copied_when_planned(data):
    step = steps.decode(data)
    arrays = step.table.indptr.copy(), step.table.indices.copy(), step.table.lengths.copy()
    expected = step.expect()
    step.table = ck.PageTable(*arrays, 16)
    plan = step.plan()
    for array in arrays:
        array[:] = -1
    expected.check(run(plan, step))


def test_same_call_gives_the_same_bits(data):
    step = steps.shared_prefix(data, 2048, range(0, 240, 10), q_lens=[1] * 23 + [50], causal=True)
    for share in steps.SHARES:
        plan = step.plan(share=share)
        first = step.run(share=share)
        assert first.out.isfinite().all()
        assert all(same_bits(run(plan, step), first) for _ in range(4))


@pytest.mark.default_kernels
@pytest.mark.not_on_vulkan
@pytest.mark.parametrize("dtype", ["float16", np.float16, np.dtype("float16"), torch.float16], ids=repr)
def test_dtype_and_device_take_every_spelling(data, dtype):
    step = steps.decode(data)
    plan = ck.plan(
        step.table, q_heads=np.int64(8), kv_heads=2, head_dim=128, dtype=dtype, device=step.q.device
    )
    assert plan.device == str(step.q.device)
    step.expect().check(run(plan, step))


def two_trees(data):
    """Three requests share 64 pages, and two of them 32 more. A fourth is on its own."""
    root, branch = range(64), range(64, 96)
    paths = [[*root, *branch, 96], [97, 98], [*root, 99], [*root, *branch, 100]]
    return steps.forest(data, paths, [1536 + 5, 20, 1024 + 7, 1536 + 16])


def test_describe_gives_the_forest(data):
    step = two_trees(data)
    description = step.plan(share="always").describe()
    nodes = description.nodes
    found = {
        (n.start, n.tokens, n.requests, nodes[n.parent].tokens if n.parent >= 0 else None) for n in nodes
    }
    assert found == {
        (0, 1024, 3, None),
        (1024, 512, 2, 1024),
        (1536, 5, 1, 512),
        (1536, 16, 1, 512),
        (1024, 7, 1, 1024),
        (0, 20, 1, None),
    }
    assert all(node.parent < index and node.splits >= 1 for index, node in enumerate(nodes))
    token_bytes = 2 * step.k[0, 0].nbytes
    assert description.bytes_read == token_bytes * sum(node.tokens for node in nodes)
    assert description.bytes_read_unshared == token_bytes * step.table.lengths.sum()
    assert "1,024 tokens, shared by 3 requests" in str(description)


def test_describe_without_sharing(data):
    description = two_trees(data).plan(share="off", num_splits=1).describe()
    assert description.bytes_read == description.bytes_read_unshared
    assert description.partial_states == 0
    assert all(node.requests == 1 for node in description.nodes if node.splits)


def test_num_splits_is_fewer_only_for_short_nodes(data):
    nodes = steps.shared_prefix(data, 2048, [1, 1]).plan(share="always", num_splits=4).describe().nodes
    assert {(node.tokens, node.splits) for node in nodes} == {(2048, 4), (1, 1)}


@pytest.mark.parametrize("options", [{}, {"batch_invariant": True}], ids=str)
def test_num_splits_is_more_only_where_a_sum_would_lose_accuracy(device, options):
    def splits(tokens):
        table = ck.PageTable([0, 1], [0], [tokens], tokens)
        heads = {"q_heads": 1, "kv_heads": 1, "head_dim": 64, "dtype": "float16"}
        return ck.plan(table, device=device, num_splits=1, **heads, **options).describe().nodes[0].splits

    assert splits(2**20) == 1
    # Only Vulkan's kernels limit the keys that they can sum within the bound.
    assert (splits(2**29) > 1) == (device == "vulkan")


def test_dead_entries_are_not_shared(data):
    table = ck.PageTable([0, 3, 6], [0, 7, 8, 0, 7, 8], [16, 16], 16)
    plan = ck.plan(
        table, q_heads=1, kv_heads=1, head_dim=64, dtype="float16", device=data.device, share="always"
    )
    assert sum(node.tokens for node in plan.describe().nodes) == 16


@pytest.mark.default_kernels
def test_auto_shares_a_long_prefix_of_many_requests(device):
    blocks = np.hstack([np.tile(np.arange(1024), (64, 1)), 1024 + np.arange(64)[:, None]])
    table = ck.PageTable.from_block_table(blocks, [1025 * 16] * 64, 16)
    description = ck.plan(
        table, q_heads=32, kv_heads=32, head_dim=128, dtype="float16", device=device
    ).describe()
    assert description.bytes_read * 1025 * 64 == description.bytes_read_unshared * (1024 + 64)


def test_describe_names_the_kernel_and_the_workspace(data, request):
    step = steps.decode(data)
    plan = step.plan(share="always", num_splits=2)
    _, forced, _ = request.node.callspec.params["device"]
    description = plan.describe()
    assert description.workspace_bytes == 4 * description.partial_states * 8 * (128 + 1) > 0
    plan.run(*step.arrays)
    assert description.kernel == plan.describe().kernel == (forced or description.kernel)
    assert f"on the {description.kernel} kernel" in str(description)


@pytest.mark.only_on("cuda")
@pytest.mark.not_on_vulkan
@pytest.mark.default_kernels
def test_arrays_that_force_the_slow_kernel_are_named(data):
    step = steps.decode(data)
    plan, shifted = step.plan(), data.normal(step.q.numel() + 1)[1:].view_as(step.q).copy_(step.q)
    planned = plan.describe().kernel
    with pytest.warns(
        ck.PerformanceWarning, match=r"^Plan\.run: q is not aligned to 16 bytes.*'general'"
    ) as caught:
        step.expect().check(plan.run(shifted, step.k, step.v))
    assert (plan.describe().kernel, caught[0].filename) == ("general", __file__)
    plan.run(*step.arrays)
    assert plan.describe().kernel == planned != "general"
