"""An output may share no byte with another argument, but may interleave with one."""

import cascadekv as ck
import pytest
import torch
from support.accuracy import expect_attention, expect_pair, same_bits
from support.calls import TABLE, tensors_in, valid_call

pytestmark = [pytest.mark.default_kernels, pytest.mark.also_on_vulkan, pytest.mark.emulated_cases(99)]

#: For each call, pairs of what it writes and of another argument.
PAIRS = {
    "attention": [("out.out", "q"), ("out.out", "v"), ("out.lse", "sinks"), ("out.lse", "mask")],
    "paged_attention": [("out.out", "k_pages")],
    "Plan.run": [("out.out", "q"), ("out.out", "v_pages")],
    "merge_state": [("out.out", "v_a"), ("out.out", "v_b"), ("out.lse", "s_a"), ("out.lse", "s_b")],
    "merge_state_in_place": [("v", "v_other"), ("s", "s_other")],
    "merge_states": [("out.out", "v"), ("out.lse", "s")],
    "append_kv": [("k_pages", "v_pages"), ("k_pages", "v"), ("v_pages", "k")],
}


@pytest.mark.parametrize(
    ("name", "written", "other"), [(name, *pair) for name, pairs in PAIRS.items() for pair in pairs]
)
def test_one_common_element_is_refused(data, name, written, other):
    function, arguments = valid_call(data, name)
    if other in ("sinks", "mask"):
        arguments[other] = data.normal(*{"sinks": [4], "mask": [2, 3]}[other], dtype="float32")
    field = written.removeprefix("out.")
    target = arguments[written] if field == written else getattr(arguments["out"], field)
    sizes = target.numel(), arguments[other].numel()
    memory = data.normal(sum(sizes) - 1, dtype=target.dtype)
    target, arguments[other] = (
        memory[: sizes[0]].view(target.shape),
        memory[-sizes[1] :].view(arguments[other].shape),
    )
    arguments |= (
        {written: target} if field == written else {"out": arguments["out"]._replace(**{field: target})}
    )
    tensors = tuple(tensors_in(arguments.values()))
    before = tuple(tensor.clone() for tensor in tensors)
    with pytest.raises(ValueError, match=rf"^{name}: .*(\b{other} overlaps|overlaps {other}\b)"):
        function(**arguments)
    assert same_bits(tensors, before)


def test_merge_state_into_its_input_points_to_the_call_for_that(data):
    a, b = data.state(2, 4, 64), data.state(2, 4, 64)
    with pytest.raises(ValueError, match="overlaps v_b; call merge_state_in_place instead"):
        ck.merge_state(*a, *b, out=b)


def test_an_output_may_not_overlap_itself(data):
    q, k, v = data.dense(2, 16, (4, 2), 64)
    with pytest.raises(ValueError, match="out has strides that overlap"):
        ck.attention(q, k, v, out=torch.zeros_like(q).as_strided(q.shape, (192, 64, 1)))


def test_a_state_may_be_merged_into_itself(data):
    state = data.state(9, 4, 128)
    expected = expect_pair(state, state, torch.float16)
    ck.merge_state_in_place(*state, *state)
    expected.check(state)


def test_interleaved_views_are_apart(data):
    pool, rows = data.normal(3, 16, 2, 2, 64), data.normal(2, 4 + 2 + 2 + 4, 64)
    k_pages, v_pages = pool.unbind(2)
    q, k, v, out = rows.split([4, 2, 2, 4], 1)
    ck.append_kv(k_pages, v_pages, k, v, data.tensor([19, 36]))
    ck.paged_attention(q, k_pages, v_pages, TABLE, out=out)
    assert same_bits(v_pages[2, 4], v[1])
    expect_attention(q, k_pages, v_pages, TABLE).check(out)
