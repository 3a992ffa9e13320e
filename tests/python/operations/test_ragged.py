"""`Ragged`: the requests' keys lie back to back, without pages."""

import math

import cascadekv as ck
import pytest
import torch
from support.accuracy import expect_attention, same_bits
from support.data import DTYPES, to_layout

pytestmark = pytest.mark.also_on_vulkan

LENGTHS, Q_LENS = [37, 0, 300, 1, 130, 16], [37, 0, 1, 1, 70, 0]


def arrays(data, dtype="float16", v_dim=128):
    """K and V have spare tokens."""
    q, k, v = data.dense(sum(Q_LENS), sum(LENGTHS) + 5, dtype=dtype)
    k[-5:], v[-5:] = math.nan, math.nan
    return q, k, v[..., :v_dim]


def plan_for(data, lengths=LENGTHS, q_lens=Q_LENS, **options):
    heads = {"q_heads": 8, "kv_heads": 2, "head_dim": 128, "dtype": "float16"}
    return ck.plan(ck.Ragged(lengths), q_lens=q_lens, device=data.device, **heads, **options)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.emulated_cases(2)
def test_each_request_is_dense_attention(data, dtype, layout):
    q, k, v = arrays(data, dtype, v_dim=64)
    options = {"causal": True, "alibi_slopes": data.slopes(8)}
    out = ck.paged_attention(
        q, *to_layout(k, v, layout), ck.Ragged(LENGTHS), q_lens=Q_LENS, layout=layout, **options
    )
    keys, values = (x[:-5].split(LENGTHS) for x in (k, v))
    for *request, actual in zip(q.split(Q_LENS), keys, values, out.split(Q_LENS), strict=True):
        if len(actual):
            expect_attention(*request, **options).check(actual)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"window": 20},
        {"num_splits": 3},
        {"batch_invariant": True},
        {"capacity": ck.Capacity(8, 200, 500)},
    ],
    ids=lambda options: ",".join(options),
)
@pytest.mark.emulated_cases(5)
def test_plan_and_update(data, options):
    q, k, v = arrays(data)
    plan = plan_for(data, **options)
    for lengths, q_lens in ((LENGTHS, Q_LENS), (LENGTHS[::-1], Q_LENS[::-1])):
        plan.update(ck.Ragged(lengths), q_lens)
        expected = expect_attention(q, k, v, ck.Ragged(lengths), q_lens=q_lens, **options)
        expected.check(plan.run(q, k, v, return_lse=True))


def test_a_neighbours_nan_stays_its_own(data):
    q, k, v = arrays(data)
    k[:37], v[:37], k[338:], v[338:] = math.nan, math.nan, math.nan, math.nan
    assert plan_for(data).run(q, k, v)[37:39].isfinite().all()


def test_invariant_bits_do_not_depend_on_the_offset(data):
    q, k, v = arrays(data)
    whole = plan_for(data, batch_invariant=True).run(q, k, v)
    alone = plan_for(data, [130], [70], batch_invariant=True).run(q[39:], k[338:468], v[338:468])
    assert same_bits(whole[39:], alone)


@pytest.mark.default_kernels
def test_no_keys(data):
    q, k, v = data.dense(2, 0)
    for invariant in (False, True):
        out, lse = plan_for(data, [0, 0], [1, 1], batch_invariant=invariant).run(q, k, v, return_lse=True)
        assert (out == 0).all()
        assert torch.isneginf(lse).all()


@pytest.mark.default_kernels
def test_refusals(data):
    q, k, v = arrays(data)
    with pytest.raises(ValueError, match="the lengths add up to 484 tokens, but k_pages has only 483"):
        plan_for(data).run(q, k[:483], v[:483])
    with pytest.raises(ValueError, match=r"k_pages has shape .* expected \[tokens, kv_heads=2, dim=128\]"):
        plan_for(data).run(q, k[None], v[None])
    with pytest.raises(ValueError, match=r"plan: table.lengths\[1\] is -1"):
        plan_for(data, [3, -1], [1, 1])
    with pytest.raises(ValueError, match="lengths add up to more than the limit"):
        plan_for(data, [2**29] * 2, [1, 1])

    plan = plan_for(data, capacity=ck.Capacity(8, 200, 1000))
    plan.run(q, k, v)
    with pytest.raises(ValueError, match="add up to 490 tokens, but the plan ran with only 489"):
        plan.update(ck.Ragged([490]))
    with pytest.raises(ValueError, match="table is paged, unlike the first"):
        plan.update(ck.PageTable([0, 1], [0], [1], 1))
