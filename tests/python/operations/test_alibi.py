"""`alibi_slopes`: a bias that is linear in the distance from the query to the key."""

import math

import cascadekv as ck
import numpy as np
import pytest
from support import steps
from support.accuracy import check_attention
from support.data import DTYPES, Data

pytestmark = pytest.mark.also_on_vulkan


def test_the_reference_adds_it_after_the_soft_cap():
    data = Data("cpu", 0)
    q, k, v = data.dense(5, 40, dtype="float32")
    slopes = data.slopes(8)
    distances = np.arange(40) - np.arange(35, 40)[:, None, None]
    as_mask = ck.reference.attention(q, k, v, softcap=2, mask=slopes.numpy()[:, None] * distances)
    np.testing.assert_allclose(ck.reference.attention(q, k, v, softcap=2, alibi_slopes=slopes), as_mask)


@pytest.mark.emulated_cases(1)
def test_known_answer(data):
    """Equal scores and a slope of ln 2 give the keys the weights 1/4, 1/2 and 1."""
    q, k = data.full((1, 1, 64), 0), data.full((3, 1, 64), 1)
    v = data.tensor([7, 14, 0], "float16")[:, None, None].repeat(1, 1, 64)
    out, lse = ck.attention(q, k, v, alibi_slopes=data.tensor([math.log(2)], "float32"), return_lse=True)
    np.testing.assert_allclose(out.cpu(), 5, rtol=1e-3)
    np.testing.assert_allclose(lse.cpu(), math.log(1.75), atol=1e-3)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("step", [steps.decode, steps.mixed])
def test_each_sharer_has_its_own_position(data, step, dtype):
    step(data, dtype=dtype).check(splits=(None, 3), alibi_slopes=data.slopes(8))


@pytest.mark.parametrize(
    "planning", [{"window": 100}, {"kv_dtype": "float8_e4m3fn"}, {"causal": False}, {"page_size": 5}], ids=str
)
def test_with_other_options(data, planning):
    step = steps.mixed(data, **planning)
    others = {"softcap": 3.0, "sinks": data.normal(8), "mask": data.flags(len(step.q), 30)}
    step.check(unit_normal=False, alibi_slopes=data.slopes(8), **others)


def test_positions_run_on_across_levels(data):
    step = steps.forest(data, [[0, 1, 2], [3], [4, 5]], [37, 9, 20], q_lens=[1, 3, 1])
    rows = [step.table.indices[first:end] for first, end in ((0, 3), (3, 4), (4, 6))]
    step.table = [
        ck.Level(steps.csr_table(rows[:1], [37], 16), [2]),
        ck.Level(steps.csr_table(rows[1:], [9, 20], 16), [1, 1]),
    ]
    step.planning = {"q_lens": [3, 2], "causal": True}
    step.check(alibi_slopes=data.slopes(8))


def test_dense(data):
    check_attention(data, *data.dense(70, 3000), causal=True, splits=(None, 4), alibi_slopes=data.slopes(8))


@pytest.mark.default_kernels
def test_bad_slopes_are_refused(data):
    arrays = data.dense()
    with pytest.raises(ValueError, match=r"alibi_slopes has shape \[2\], expected \[q_heads=8\]"):
        ck.attention(*arrays, alibi_slopes=data.slopes(2))
    with pytest.raises(TypeError, match="alibi_slopes has dtype float16, expected float32"):
        ck.attention(*arrays, alibi_slopes=data.normal(8))
