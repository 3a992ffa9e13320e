"""Models as torch's own tools wrap them."""

import copy

import pytest
import torch
from cascadekv import hf
from support import models
from support.models import LOGITS, alone, as_lists, check_against_eager, forced, forest, left_padded, tokens

pytestmark = pytest.mark.default_kernels


def check_every_call(model, held_as, reference=None):
    reference = reference or model
    check_against_eager(reference, left_padded(forest(), model.device), held_as, max_new_tokens=4)
    answers = hf.prefill(held_as, tokens(20, 0)).generate([tokens(3, 1)], max_new_tokens=4)
    assert (
        as_lists(answers)
        == alone(reference, torch.cat([tokens(20, 0), tokens(3, 1)]), max_new_tokens=4).tolist()
    )
    hf.verify(held_as)


def never_compiles(graph, inputs):
    raise AssertionError("a forward pass of cascadekv.hf was compiled")


@pytest.mark.parametrize("part", ["wrapper", "in place", "forward", "layer", "layer in place"])
def test_a_compiled_model(device, part):
    model = held_as = models.build("llama", device)
    layers, options = model.model.layers, {"backend": never_compiles, "fullgraph": True}
    if part == "wrapper":
        held_as = torch.compile(model, **options)
    elif part == "in place":
        model.compile(**options)
    elif part == "forward":
        model.forward = torch.compile(model.forward, **options)
    elif part == "layer":
        layers[0] = torch.compile(layers[0], **options)
    else:
        layers[1].compile(**options)
    check_every_call(model, held_as, models.shared("llama", device))


def test_distributed_data_parallel(device):
    model = models.build("llama", device)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        check_every_call(model, torch.compile(torch.nn.parallel.DistributedDataParallel(model)))
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_oss"])
@pytest.mark.parametrize("where", ["around the call", "in forward"])
def test_float32_weights_under_autocast_are_about_as_accurate_as_stock(device, family, dtype, where):
    exact = models.shared(family, device)
    inputs = left_padded([torch.cat([tokens(40, 0), tokens(3 + row, row)]) for row in range(16)], device)
    options = {**inputs, **forced(inputs, 6), **LOGITS}
    model, right = copy.deepcopy(exact), exact.generate(**options)
    if where == "in forward":  # As accelerate prepares a model for mixed precision.
        model.forward = torch.autocast(device, dtype)(model.forward)
    with torch.autocast(device, dtype, enabled=where != "in forward"):
        stock, ours = model.generate(**options), hf.generate(model, **options)
        assert hf.prefill(model, tokens(9, 0))._store.layout.dtype == dtype
        hf.verify(model)
    right, stock, ours = (torch.stack(result.logits) for result in (right, stock, ours))
    assert (ours - right).norm() <= 1.25 * (stock - right).norm()
