"""The oracle, against loops that follow the definitions key by key, and the checks built on it."""

import math

import cascadekv as ck
import numpy as np
import pytest
import torch
from support import steps
from support.accuracy import check_routes_agree, expect_attention
from support.data import Data, to_layout


def naive_softmax(scores, values, dim):
    if not scores:
        return np.zeros(dim), -math.inf
    weights = [math.exp(score - max(scores)) for score in scores]
    out = sum(weight * value for weight, value in zip(weights, values, strict=True)) / sum(weights)
    return out, max(scores) + math.log(sum(weights))


def naive_attention(q, k, v, causal=False, window=None, scale=None, softcap=None, sinks=None, mask=None):
    """`k` and `v` are sequences of `[kv_heads, dim]`."""
    rows, heads, dim = q.shape
    out, lse = np.empty(q.shape), np.empty((rows, heads))
    for row, head in np.ndindex(rows, heads):
        position = len(k) - rows + row
        scores, values = ([], []) if sinks is None else ([sinks[head]], [np.zeros(dim)])
        for key in range(len(k)):
            if (causal and key > position) or (window and key < position - window + 1):
                continue
            kv_head = head // (heads // len(k[key]))
            score = (1 / math.sqrt(dim) if scale is None else scale) * q[row, head] @ k[key][kv_head]
            if softcap:
                score = softcap * math.tanh(score / softcap)
            if mask is not None and (column := key - len(k) + mask.shape[-1]) >= 0:
                entry = mask[row, column] if mask.ndim == 2 else mask[row, head, column]
                if (not entry) if mask.dtype == bool else entry <= -1e38:
                    continue
                score += 0 if mask.dtype == bool else entry
            scores.append(score)
            values.append(v[key][kv_head])
        out[row, head], lse[row, head] = naive_softmax(scores, values, dim)
    return out, lse


def assert_equal(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-12)


def random_options(data, rows, heads):
    shape = (*data.choice((rows,), (rows, heads)), data.choice(1, 4, 40))
    bias = np.where(data.rng.random(shape) < 0.3, data.choice(-math.inf, -2e38), data.rng.normal(size=shape))
    return {
        "causal": data.choice(False, True),
        "window": data.choice(None, 1, 5),
        "scale": data.choice(None, 0.0, -0.7),
        "softcap": data.choice(None, 1.5),
        "sinks": data.choice(None, data.rng.normal(size=heads)),
        "mask": data.choice(None, data.rng.random(shape) < 0.6, bias),
    }


@pytest.mark.parametrize("seed", range(40))
def test_attention(seed):
    data = Data("cpu", seed)
    q, k, v = data.dense(data.choice(1, 6), data.choice(0, 3, 17), (6, data.choice(1, 2, 6)), 8, "float64")
    options = random_options(data, len(q), 6)
    layout, splits = data.choice("NHD", "HND", "packed4"), data.choice(None, 2, 20)
    actual = ck.reference.attention(
        q, *to_layout(k, v, layout), layout=layout, num_splits=splits, return_lse=True, **options
    )
    assert_equal(actual, naive_attention(q.numpy(), k.numpy(), v.numpy(), **options))


def test_batched_attention_against_torch():
    q, k, v = Data("cpu", 0).dense(9, 9, (6, 2), 16, "float64", batch=(3,))
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in (q, k, v)), is_causal=True, enable_gqa=True
    )
    assert_equal([ck.reference.attention(q, k, v, causal=True)], [expected.transpose(1, 2)])


@pytest.mark.parametrize("seed", range(20))
def test_paged_attention_with_and_without_levels(seed):
    data = Data("cpu", seed)
    k, v = (data.normal(8, 4, 2, 8, dtype="float64") for _ in "kv")
    q = data.normal(6, 4, 8, dtype="float64").numpy()
    options = random_options(data, 6, 4)
    roots, leaves = [([5, 2], 6), ([7], 4)], [([0], 3), ([], 0), ([6, 1, 3], 9)]
    root_table, leaf_table = (steps.csr_table(*zip(*nodes, strict=True), 4) for nodes in (roots, leaves))
    if seed % 2:
        table = [ck.Level(root_table, [2, 1]), ck.Level(leaf_table, [1, 1, 1])]
        requests = [[roots[0], leaves[0]], [roots[0], leaves[1]], [roots[1], leaves[2]]]
    else:
        table, requests = leaf_table, [[leaf] for leaf in leaves]
    layout = data.choice("NHD", "HND")

    out, lse = ck.reference.paged_attention(
        q, *to_layout(k, v, layout), table, q_lens=[2, 1, 3], layout=layout, return_lse=True, **options
    )

    for nodes, rows in zip(requests, (slice(0, 2), slice(2, 3), slice(3, 6)), strict=True):
        places = [(pages[token // 4], token % 4) for pages, length in nodes for token in range(length)]
        keys, values = ([pool[place].numpy() for place in places] for pool in (k, v))
        mask = None if options["mask"] is None else options["mask"][rows]
        assert_equal(
            (out[rows], lse[rows]), naive_attention(q[rows], keys, values, **options | {"mask": mask})
        )


@pytest.mark.parametrize(("lse_base", "unit"), [("e", 1), ("2", math.log(2))])
def test_merge_states(lse_base, unit):
    v, s = (x.double().numpy() for x in Data("cpu", 0).state(3, 4, 2, 5))
    s[0, 1], s[1, 2], s[2] = -math.inf, math.inf, -math.inf
    v[np.isinf(s)] = math.nan
    padded = ck.reference.merge_states(v, s, lse_base=lse_base)
    for row, head in np.ndindex(3, 2):
        live = np.isfinite(s[row, :, head])
        out, lse = naive_softmax(list(s[row, live, head] * unit), v[row, live, head], 5)
        assert_equal((padded.out[row, head], padded.lse[row, head]), (out, lse / unit))
    flat = v.reshape(12, 2, 5), s.reshape(12, 2)
    assert_equal(ck.reference.merge_states(*flat, indptr=[0, 4, 8, 12], lse_base=lse_base), padded)


def test_base_two_only_rescales_the_lse():
    arrays = Data("cpu", 0).dense()
    out, lse = ck.reference.attention(*arrays, return_lse=True)
    assert_equal(ck.reference.attention(*arrays, return_lse=True, lse_base="2"), (out, lse / math.log(2)))


@pytest.mark.parametrize("unit_normal", [True, False])
@pytest.mark.parametrize("damage", [0.02, math.nan, math.inf])
@pytest.mark.parametrize("part", ["out", "lse"])
def test_checks_notice_one_wrong_element(part, damage, unit_normal):
    expected = expect_attention(*Data("cpu", 0).dense(), unit_normal=unit_normal)
    right, wrong = (ck.State(expected.out.half(), expected.lse.float()) for _ in range(2))
    getattr(wrong, part).view(-1)[-1] += damage
    expected.check(right)
    with pytest.raises(AssertionError, match=r"1 of \d+ are wrong"):
        expected.check(wrong)
    for routes in ({"a": right, "b": wrong}, {"a": wrong, "b": right}):
        with pytest.raises(AssertionError, match=r"1 of \d+ are wrong"):
            check_routes_agree(routes, torch.float16)
