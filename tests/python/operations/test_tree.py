"""`Tree`, and both passes of `tree_attention` against the reference."""

import pickle

import cascadekv as ck
import numpy as np
import pytest
import torch
from support import trees
from support.accuracy import same_bits
from support.data import Data


@pytest.mark.parametrize("seed", range(30))
def test_from_sequences_stores_each_prefix_once(seed):
    rng = np.random.default_rng(seed)
    sequences = [rng.choice([1, 256, 70_000], rng.integers(7)).tolist() for _ in range(rng.integers(12))]
    tree, tokens, index = ck.Tree.from_sequences(sequences)
    assert len(tokens) == len({tuple(row[: end + 1]) for row in sequences for end in range(len(row))})
    firsts = np.cumsum([0, *tree.lengths])
    previous = np.arange(len(tokens)) - 1
    previous[firsts[:-1]] = firsts[tree.parents + 1] - 1
    for sequence, rows in zip(sequences, index, strict=True):
        assert tokens[rows].tolist() == sequence
        assert tree.positions[rows].tolist() == list(range(len(sequence)))
        assert previous[rows].tolist() == [-1, *rows][: len(rows)]


def test_from_sequences_takes_arrays_and_makes_no_needless_node():
    rows = torch.tensor([[5, 6, 7, 8], [5, 6, 1, 2]], dtype=torch.int16)
    for sequences in (rows, rows.numpy(), [*rows, rows[0, :3]]):
        tree, tokens, _ = ck.Tree.from_sequences(sequences)
        assert (tree.lengths.tolist(), tree.parents.tolist()) == ([2, 2, 2], [-1, 0, 0])
        assert tokens.tolist() == [5, 6, 1, 2, 7, 8]


def test_positions_skip_empty_nodes_and_survive_pickling():
    tree = ck.Tree([2, 0, 1, 3, 2], [-1, 0, -1, 1, 2])
    assert pickle.loads(pickle.dumps(tree)).positions.tolist() == [0, 1, 0, 2, 3, 4, 1, 2]


@pytest.mark.parametrize("seed", range(8))
def test_the_reference_against_autograd(seed):
    data = Data("cpu", seed)
    tree = ck.Tree([3, 0, 2, 4, 1, 2], [-1, 0, -1, 1, 0, 3])
    q, k, v = trees.inputs(data, tree, dims=(8, 5), dtype="float64")
    sinks, window, cap = (
        data.normal(4, dtype="float64").requires_grad_(),
        data.choice(3, 99),
        data.choice(1, 9),
    )
    sees = torch.zeros(12, 12, dtype=torch.bool)
    for path in ([0, 1, 2, 5, 6, 7, 8, 10, 11], [3, 4], [0, 1, 2, 9]):
        for place, row in enumerate(path):
            sees[row, path[: place + 1][-window:]] = True
    scores = torch.einsum("qhd,khd->qhk", q, k.repeat_interleave(2, 1)) * 0.4
    scores = (cap * torch.tanh(scores / cap)).masked_fill(~sees[:, None], -torch.inf)
    lse = torch.logaddexp(scores.logsumexp(-1), sinks)
    out = torch.einsum("qhk,khd->qhd", (scores - lse[..., None]).exp(), v.repeat_interleave(2, 1))
    upstream = [data.normal(*one.shape, dtype="float64") for one in (out, lse)]

    options = {"window": window, "scale": 0.4, "softcap": cap, "sinks": sinks}
    state = ck.reference.tree_attention(q, k, v, tree, return_lse=True, **options)
    gradients = ck.reference.tree_attention_backward(q, k, v, tree, state, *upstream, **options)
    expected = [out, lse, *torch.autograd.grad([out, lse], [q, k, v, sinks], upstream)]
    for actual, right in zip([*state, *gradients], expected, strict=True):
        np.testing.assert_allclose(actual, right.detach(), rtol=0, atol=1e-12)


@pytest.mark.parametrize("seed", range(16))
def test_random_trees(data, seed):
    tree = trees.random_tree(data)
    heads = data.choice((1, 1), (6, 2), (7, 1), (3, 3))
    dims = data.choice((64, 64), (128, 128), (20, 20), (48, 16), (33, 80))
    options = {
        "window": data.choice(None, None, 2, 37),
        "scale": data.choice(None, -0.2),
        "softcap": data.choice(None, 2.5),
        "sinks": data.choice(None, data.normal(heads[0], dtype="float32").requires_grad_()),
    }
    arrays = trees.inputs(data, tree, heads, dims, data.choice("float16", "bfloat16", "float32"))
    trees.check_both_passes(data, tree, *arrays, uses_lse=data.choice(False, True), **options)


@pytest.mark.parametrize("window", [None, 50])
@pytest.mark.default_kernels
def test_a_comb_that_is_a_thousand_deep(data, window):
    tree = ck.Tree([1] * 2000, [-1, *(2 * (node // 2) for node in range(1999))])
    trees.check_both_passes(data, tree, *trees.inputs(data, tree, (2, 1), (16, 16)), window=window)


def test_a_group_that_is_wider_than_a_tile(data):
    tree = trees.group(9, [4, 7])
    trees.check_both_passes(data, tree, *trees.inputs(data, tree, (300, 1), (32, 32), "float16"))


def test_roots_alone_are_packed_causal_attention(data):
    tree = ck.Tree([70, 200], [-1, -1])
    q, k, v = (one.detach() for one in trees.inputs(data, tree, dtype="float16"))
    packed = ck.paged_attention(q, k, v, ck.Ragged([70, 200]), q_lens=[70, 200], causal=True)
    assert same_bits(ck.tree_attention(q, k, v, tree), packed)


@pytest.mark.default_kernels
def test_gradients_repeat_on_any_number_of_threads(data):
    tree = trees.group(300, [150, 20, 260])
    arrays = trees.inputs(data, tree)
    out = ck.tree_attention(*arrays, tree)
    upstream, threads = data.normal(*out.shape, dtype="float32"), ck.get_num_threads()
    results = []
    try:
        for count in (1, 3, 3):
            ck.set_num_threads(count)
            results.append(torch.autograd.grad(out, arrays, upstream, retain_graph=True))
    finally:
        ck.set_num_threads(threads)
    assert all(same_bits(results[0], result) for result in results[1:])


@pytest.mark.default_kernels
@pytest.mark.parametrize("dim", [64, 128])
def test_gradients_repeat_under_deterministic_algorithms(data, dim):
    tree = trees.group(1500, [150, 20, 260])
    arrays = trees.inputs(data, tree, dims=(dim, dim), dtype="bfloat16")
    out = ck.tree_attention(*arrays, tree)
    upstream = data.normal(*out.shape, dtype="bfloat16")
    usual = torch.autograd.grad(out, arrays, upstream, retain_graph=True)
    torch.use_deterministic_algorithms(True)
    try:
        results = [torch.autograd.grad(out, arrays, upstream, retain_graph=True) for _ in range(5)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(same_bits(results[0], result) for result in results[1:])
    trees.check_gradients(usual, [one.double().cpu().numpy() for one in results[0]], torch.bfloat16)


@pytest.mark.default_kernels
def test_no_tokens(data):
    tree, sinks = ck.Tree([], []), data.normal(4, dtype="float32").requires_grad_()
    ck.tree_attention(*trees.inputs(data, tree), tree, sinks=sinks).sum().backward()
    assert sinks.grad.tolist() == [0] * 4


def test_numpy_arrays():
    data, tree = Data("cpu", 0), trees.group(40, [5, 9])
    q, k, v = (one.detach().numpy() for one in trees.inputs(data, tree))
    options = {"sinks": np.array([1, -np.inf, np.inf, 0], np.float32), "window": np.int8(20)}
    state = ck.tree_attention(q, k, v, tree, return_lse=True, **options)
    gradients = ck.tree_attention_backward(q, k, v, tree, state, q, **options)
    expected = ck.reference.tree_attention_backward(q, k, v, tree, state, q, **options)
    trees.check_gradients(map(torch.from_numpy, gradients), expected, torch.float32)
    assert ck.tree_attention_backward(q, k, v, tree, state, q).sinks is None


@pytest.mark.only_on("vulkan")
@pytest.mark.default_kernels
def test_vulkan_has_the_forward_pass_alone(data):
    tree = trees.group(40, [5, 9])
    host = [one.detach().numpy() for one in trees.inputs(data, tree)]
    q, k, v = (ck.to_device(one, "vulkan") for one in host)
    state = ck.tree_attention(q, k, v, tree, return_lse=True)
    np.testing.assert_allclose(state.out.numpy(), ck.reference.tree_attention(*host, tree), atol=5e-5)
    with pytest.raises(ValueError, match="tree_attention_backward: vulkan:0 has no backward pass"):
        ck.tree_attention_backward(q, k, v, tree, state, q)


@pytest.mark.parametrize(
    ("lengths", "parents", "error", "message"),
    [
        ([1, 2], [-1], ValueError, "parents has 1 entries, expected 2"),
        ([1, -2], [-1, 0], ValueError, r"lengths\[1\] is -2"),
        ([1, 2], [-1, 1], ValueError, r"parents\[1\] is 1, expected an earlier node"),
        ([1], [-2], ValueError, r"parents\[0\] is -2"),
        ([2**29] * 2, [-1, -1], ValueError, "lengths add up to more than the limit"),
        ([1.5], [-1], TypeError, "lengths has dtype float64"),
    ],
)
def test_a_bad_tree_is_refused(lengths, parents, error, message):
    with pytest.raises(error, match=f"Tree: {message}"):
        ck.Tree(lengths, parents)


@pytest.mark.parametrize("kind", [torch.as_tensor, np.asarray])
@pytest.mark.parametrize(
    ("changed", "error", "message"),
    [
        ({"tree": ck.Tree([4], [-1])}, ValueError, r"q has shape \[5, 4, 8\], expected \[tokens=4"),
        ({"tree": [5]}, TypeError, "tree is a list"),
        ({"k": np.zeros((5, 3, 8), np.float32)}, ValueError, "v has shape"),
        ({"k": np.zeros((5, 2, 8), np.float16)}, TypeError, "k has dtype float16"),
        ({"v": None}, TypeError, "v is (a )?None"),
        ({"sinks": np.zeros(2, np.float32)}, ValueError, "sinks has shape"),
        ({"window": 0}, ValueError, "window is 0"),
        ({"window": 2.5}, TypeError, "window is 2.5"),
        ({"scale": "1"}, TypeError, "scale is '1'"),
        ({"softcap": -1}, ValueError, "softcap is -1"),
    ],
)
def test_bad_arguments_are_refused(kind, changed, error, message):
    q, k = np.zeros((5, 4, 8), np.float32), np.zeros((5, 2, 8), np.float32)
    given = {"q": q, "k": k, "v": k, "tree": ck.Tree([5], [-1])} | changed
    given = {name: kind(one) if isinstance(one, np.ndarray) else one for name, one in given.items()}
    with pytest.raises(error, match=f"tree_attention: {message}"):
        ck.tree_attention(**given)
    with pytest.raises(error, match=f"tree_attention_backward: {message}"):
        ck.tree_attention_backward(**given, state=ck.State(kind(q), kind(q[..., 0].copy())), grad_out=kind(q))
