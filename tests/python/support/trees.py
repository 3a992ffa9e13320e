"""Trees of tokens with data, held to the reference in both passes."""

import cascadekv as ck
import numpy as np
import torch

from .accuracy import expect

#: On the relative L2 error of each gradient.
GRADIENT_TOLERANCE = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2, torch.float32: 1e-4}


def group(prompt, samples):
    """One prompt and its completions."""
    return ck.Tree([prompt, *samples], [-1, *[0] * len(samples)])


def random_tree(data):
    """Of any depth and order, with some empty nodes."""
    nodes = data.choice(1, 5, 30, 120)
    lengths = data.rng.integers(0, data.choice(4, 600 // nodes + 2), nodes)
    lengths[0] += 5
    reach = data.choice(1, 3, nodes)
    return ck.Tree(lengths, [data.rng.integers(max(-1, node - reach), node) for node in range(nodes)])


def inputs(data, tree, heads=(4, 2), dims=(64, 64), dtype="float32"):
    tokens = int(tree.lengths.sum())
    shapes = (heads[0], dims[0]), (heads[1], dims[0]), (heads[1], dims[1])
    return [data.normal(tokens, *shape, dtype=dtype).requires_grad_() for shape in shapes]


def check_gradients(actual, expected, dtype):
    for name, one, right in zip(ck.Gradients._fields, actual, expected, strict=False):
        if right is not None:
            error = np.linalg.norm(one.double().cpu().numpy() - right)
            assert error <= GRADIENT_TOLERANCE[dtype] * np.linalg.norm(right), f"the gradient of {name}"


def check_both_passes(data, tree, q, k, v, *, uses_lse=False, **options):
    state = ck.tree_attention(q, k, v, tree, return_lse=True, **options)
    expected = expect(
        lambda values: ck.reference.tree_attention(q, k, values, tree, return_lse=True, **options),
        v.detach().cpu(),
        q.dtype,
        unit_normal=False,
    )
    expected.check(tuple(one.detach() for one in state))
    outputs = state[: 1 + uses_lse]
    upstream = [data.normal(*one.shape, dtype=one.dtype) for one in outputs]
    sinks = [] if options.get("sinks") is None else [options["sinks"]]
    gradients = torch.autograd.grad(outputs, [q, k, v, *sinks], upstream)
    right = ck.reference.tree_attention_backward(q, k, v, tree, None, *upstream, **options)
    check_gradients(gradients, right, q.dtype)
