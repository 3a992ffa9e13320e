"""`tree_attention` under torch's autograd, autocast, checkpointing and compiler."""

import gc

import cascadekv as ck
import numpy as np
import pytest
import torch
from support import trees
from support.accuracy import same_bits
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.default_kernels


def loss_of(q, k, v, sinks, tree):
    out, lse = ck.tree_attention(q, k, v, tree, window=30, softcap=5.0, sinks=sinks, return_lse=True)
    return (out.transpose(0, 2) ** 2).sum() + lse.sum()


def leaves_for(data, tree):
    return [*trees.inputs(data, tree), data.normal(4, dtype="float32").requires_grad_()]


def test_the_gradient_of_a_sum_and_of_strided_inputs(data):
    tree = trees.group(40, [5, 9])
    packed = data.normal(3, 4, 54, 64, dtype="float32").requires_grad_()
    q, k, v = packed.transpose(1, 2)
    ck.tree_attention(q, k, v, tree).sum().backward()
    expected = ck.reference.tree_attention_backward(q, k, v, tree, None, torch.ones_like(q))
    trees.check_gradients(packed.grad.transpose(1, 2), expected, torch.float32)


def test_autocast(data):
    tree = trees.group(40, [5, 9])
    arrays = trees.inputs(data, tree)
    with torch.autocast(data.device, torch.bfloat16):
        out = ck.tree_attention(*arrays, tree)
    assert out.dtype == torch.bfloat16
    gradients = torch.autograd.grad(out, arrays, out.detach())
    expected = ck.reference.tree_attention_backward(*(one.bfloat16() for one in arrays), tree, None, out)
    trees.check_gradients(gradients, expected, torch.bfloat16)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(data, reentrant):
    tree = trees.group(40, [5, 9])
    leaves = leaves_for(data, tree)
    expected = torch.autograd.grad(loss_of(*leaves, tree), leaves)
    checkpoint(loss_of, *leaves, tree, use_reentrant=reentrant).backward()
    assert same_bits(tuple(leaf.grad for leaf in leaves), expected)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_compiled_graph_serves_many_trees_and_outlives_them(data, backend):
    torch.compiler.reset()
    compiled = torch.compile(loss_of, backend=backend, fullgraph=True)
    for samples in range(2, 6):
        tree = trees.group(30 + samples, [7] * samples)
        leaves = leaves_for(data, tree)
        expected = torch.autograd.grad(loss_of(*leaves, tree), leaves)
        with torch.compiler.set_stance("fail_on_recompile" if samples > 3 else "default"):
            loss = compiled(*leaves, tree)
        del tree
        gc.collect()
        torch.testing.assert_close(torch.autograd.grad(loss, leaves), expected)


def test_the_operator_keeps_torchs_rules(data):
    tree = trees.group(10, [5, 9])
    leaves = leaves_for(data, tree)
    loss_of(*leaves, tree)  # Defines the operator.
    nodes = torch.from_numpy(np.stack([tree.lengths, tree.parents]))
    results = torch.library.opcheck(torch.ops.cascadekv.tree_attention, (*leaves, nodes, 4, None, 2.0))
    assert set(results.values()) == {"SUCCESS"}


def test_other_derivatives_are_refused(data):
    tree = trees.group(10, [5, 9])
    q, k, v = trees.inputs(data, tree)
    (gradient,) = torch.autograd.grad(ck.tree_attention(q, k, v, tree).sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="tree_attention_backward"):
        gradient.sum().backward()
    with pytest.raises(ValueError, match="k has a forward-mode gradient"):
        torch.func.jvp(lambda keys: ck.tree_attention(q, keys, v, tree), (k,), (k,))
    with pytest.raises(ValueError, match="scale requires grad"):
        ck.tree_attention(q, k, v, tree, scale=torch.ones((), requires_grad=True))
