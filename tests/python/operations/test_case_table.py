"""The small sections of the case table: split_kv, mobile, shapes, widths, training and the known answers."""

import dataclasses
import math

import cascadekv as ck
import numpy as np
import pytest
import torch
from support import cases, steps, trees
from support.accuracy import check_attention, expect_attention, expect_rows
from support.data import Data, to_layout

pytestmark = pytest.mark.also_on_vulkan

MATRICES = {"merge", "ragged_merge", "padded_ragged_merge", "cascade_decode", "cascade_append"}
KNOWN = [name for name in cases.TABLE.sections() if name.startswith("known.")]


def test_every_section_has_a_test():
    small = {"split_kv", "mobile", "shapes", "widths", "training"}
    assert set(cases.TABLE.sections()) == {*MATRICES, *small, *KNOWN}


def split_problem(data, cell, offset):
    """The last channel adds `offset` to every score."""
    q, k, v = data.dense(1, cell.keys, (1, 1), cell.dim, "float32")
    q[..., -1], k[..., -1] = 1, offset
    mask = data.tensor(data.rng.permutation(cell.keys)[None] < cell.visible)
    return (q, k, v), {"scale": 1.0, "mask": mask}


@pytest.mark.parametrize("cell", cases.matrix("split_kv"))
def test_split_kv_in_the_reference(cell):
    arrays, options = split_problem(Data("cpu", 1), cell, 0)
    whole = ck.reference.attention(*arrays, return_lse=True, **options)
    arrays[1][..., -1] = cell.offset
    split = ck.reference.attention(*arrays, num_splits=cell.splits, return_lse=True, **options)
    np.testing.assert_allclose(split.out, whole.out, rtol=0, atol=1e-12)
    np.testing.assert_allclose(split.lse - cell.offset, whole.lse, rtol=0, atol=1e-12)


@pytest.mark.parametrize("cell", cases.matrix("split_kv"))
def test_split_kv(data, cell):
    arrays, options = split_problem(data, cell, cell.offset)
    expected = expect_attention(*arrays, **options)
    # Rounding a score to float32 moves its weight, and the sum of all weights, by this fraction each.
    rounding = torch.finfo(torch.float32).eps * abs(cell.offset)
    allowance = expected.allowance * (1 + 2 * rounding / expected.tolerance)
    out = data.nan_state(arrays[0].shape, "float32")
    ck.attention(*arrays, num_splits=cell.splits, return_lse=True, out=out, **options)
    dataclasses.replace(expected, allowance=allowance).check(out)


@pytest.mark.parametrize("cell", cases.matrix("mobile"))
@pytest.mark.emulated_cases(3)
def test_mobile(data, cell):
    tokens = cell.past + cell.queries
    q, k, v = data.dense(cell.queries, tokens + 13, cell.heads, cell.dim, cell.dtype)
    k[tokens:], v[tokens:] = math.nan, math.nan
    options = {"none": {}, "causal": {"causal": True}, "additive": {}}[cell.mask]
    if cell.mask == "additive":
        bias = data.normal(cell.queries, cell.queries, dtype=cell.dtype)
        options["mask"] = bias.masked_fill(data.flags(*bias.shape, chance=0.3), -math.inf)
    expected = expect_attention(q, k[:tokens], v[:tokens], **options)

    k, v = to_layout(k, v, "packed4")
    out = data.nan_state(q.shape, q.dtype)
    ck.attention(q, k[:, :, :tokens], v[:, :tokens], layout="packed4", return_lse=True, out=out, **options)
    expected.check(out)


@pytest.mark.parametrize("cell", cases.matrix("shapes"))
def test_shapes(data, cell):
    for q_lens in ([1, 1, 1], [5, 1, 3]):
        shape = {"heads": cell.heads, "dim": cell.dim, "dtype": cell.dtype}
        step = steps.shared_prefix(data, 80, [5, 18, 33], q_lens=q_lens, causal=True, **shape)
        # The last channel outweighs all the others, in the scores and in the values.
        step.q[..., -1] = 2 * math.sqrt(cell.dim)
        step.v[..., -1] *= 8
        step.check(unit_normal=False)


@pytest.mark.parametrize("cell", cases.matrix("widths"))
@pytest.mark.emulated_cases(5)
def test_widths(data, cell):
    dim, v_dim = cell.dims
    options = {"alibi_slopes": data.slopes(8)} if cell.form == "alibi" else {}
    step = steps.shared_prefix(
        data, 80, [5, 18, 33], q_lens=[5, 1, 1], causal=True, dim=dim, v_dim=v_dim, dtype=cell.dtype
    )
    if cell.form == "latent":
        step.v = step.k[..., :v_dim]
    step.check(**options)


@pytest.mark.parametrize("cell", cases.matrix("training"))
@pytest.mark.not_on_vulkan
def test_training(data, cell):
    tree = trees.group(150, [70, 1, 33])
    windowed = {"window": 40, "softcap": 3, "sinks": data.normal(4, dtype="float32").requires_grad_()}
    arrays = trees.inputs(data, tree, dims=cell.dims, dtype=cell.dtype)
    trees.check_both_passes(data, tree, *arrays, **(windowed if cell.form == "windowed" else {}))


def known_problem(data, name):
    section = cases.TABLE[name]

    def rows(key):
        column = data.tensor(cases.numbers(section[key]), section["dtype"])
        return column[:, None, None].repeat(1, 1, section.getint("dim"))

    q, k, v = rows("q"), rows("keys"), rows("values")
    options = {"causal": section.getboolean("causal", False), "scale": section.getfloat("scale")}
    if "mask" in section:
        options["mask"] = data.tensor([cases.numbers(section["mask"])] * len(q), "bool")
    return (q, k, v), options, expect_rows(cases.numbers(section["out"]), cases.numbers(section["lse"]), q)


@pytest.mark.parametrize("name", KNOWN)
def test_known_answer_in_the_reference(name):
    arrays, options, expected = known_problem(Data("cpu", 0), name)
    for splits in cases.axis(name, "splits"):
        out, lse = ck.reference.attention(*arrays, num_splits=splits or None, return_lse=True, **options)
        # The table's logarithms are rounded to float32 on the way in.
        np.testing.assert_allclose(out, expected.out, rtol=1e-7)
        np.testing.assert_allclose(lse, expected.lse, rtol=1e-7)


@pytest.mark.parametrize("name", KNOWN)
@pytest.mark.emulated_cases(9)
def test_known_answer(data, name):
    (q, k, v), options, expected = known_problem(data, name)
    expected.allowance = expected.allowance + 1e-6 * v.abs().max().item()
    splits = [count or None for count in cases.axis(name, "splits")]
    for num_splits in splits:
        out = data.nan_state(q.shape, q.dtype)
        if expected.out.isnan().any():
            out.out.zero_(), out.lse.zero_()
        ck.attention(q, k, v, num_splits=num_splits, return_lse=True, out=out, **options)
        expected.check(out, f"{num_splits=}")
    check_attention(data, q, k, v, unit_normal=False, splits=splits, **options)
