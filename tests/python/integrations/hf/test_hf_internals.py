"""What `hf` assumes about private names of torch and transformers."""

import contextvars

import pytest
import torch
import transformers
from cascadekv.hf import _internals
from support import models
from support.models import tokens
from torch.testing._internal.two_tensor import TwoTensor


def test_the_attention_implementation_changes_in_one_context_and_for_one_model():
    config, other = models.build("llama").config, models.shared("llama").config

    def names():
        elsewhere = contextvars.Context().run(lambda: config._attn_implementation)
        return config._attn_implementation, other._attn_implementation, elsewhere

    assert _internals.run_with_attention(config, "sdpa", names) == ("sdpa", "eager", "eager")
    assert names() == ("eager", "eager", "eager")


def test_a_stock_model_still_switches_its_attention_and_compiles_as_one_graph():
    model, ids = models.build("llama", num_hidden_layers=1), tokens(5, 0)[None]
    model.set_attn_implementation("sdpa")
    assert model.config._attn_implementation == "sdpa"
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    with torch.no_grad():
        torch.testing.assert_close(compiled(ids, use_cache=False).logits, model(ids).logits)


def test_a_redirected_call_skips_hooks_and_forward():
    module = torch.nn.Identity()
    module.register_forward_hook(lambda *_: 0)
    module.compile()
    _internals.redirect_calls(module, lambda x: x + 1)
    assert module(1) == 2


def test_compiled_modules_are_recognized():
    plain, in_place, by_forward = (torch.nn.Linear(1, 1) for _ in range(3))
    wrapper = torch.compile(plain)
    in_place.compile()
    by_forward.forward = torch.no_grad()(torch.compile(by_forward.forward))
    assert [_internals.is_compiled(m) for m in (plain, wrapper, in_place, by_forward)] == [
        False,
        True,
        True,
        True,
    ]
    assert _internals.without_compile_wrapper(wrapper) is plain
    assert _internals.without_compile_wrapper(plain) is plain


def test_compilation_is_off_for_one_call_however_it_ends():
    is_compiled = torch.compile(lambda x: x + torch.compiler.is_dynamo_compiling(), backend="eager")

    def interrupted():
        assert is_compiled(torch.tensor(0)) == 0
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        _internals.run_uncompiled(interrupted)
    assert is_compiled(torch.tensor(0)) == 1


def test_a_tensor_subclass_is_taken_apart():
    a, b = torch.zeros(2), torch.ones(2)
    assert list(map(id, _internals.plain_tensors(TwoTensor(a, b)))) == [id(a), id(b)]
    assert list(map(id, _internals.plain_tensors(a))) == [id(a)]


def test_a_copied_configuration_has_its_own_attention():
    config = models.shared("llama").config
    assert _internals.config_with_attention(config, "sdpa")._attn_implementation == "sdpa"
    assert config._attn_implementation == "eager"


def test_copied_modules_share_their_parameters_and_nothing_that_is_set():
    model = torch.nn.Sequential(torch.nn.Linear(1, 1))
    twin = _internals.copy_modules(model)
    model[0].weight = torch.nn.Parameter(torch.ones(1, 1))
    twin[0].in_features = 2
    assert twin[0].weight is model[0].weight
    assert model[0].in_features == 1


def test_hooks_are_recognized():
    module, registry = torch.nn.Identity(), torch.nn.modules.module
    for register in (module.register_forward_hook, module.register_forward_pre_hook):
        with register(print):
            assert _internals.has_hooks(module)
    for register in (registry.register_module_forward_hook, registry.register_module_forward_pre_hook):
        with register(print):
            assert _internals.has_global_hooks()
    assert not _internals.has_hooks(module)
    assert not _internals.has_global_hooks()


def test_the_errors_of_a_failed_compilation():
    with pytest.raises(_internals.COMPILE_ERRORS):
        torch.compile(lambda: torch._dynamo.graph_break(), backend="eager", fullgraph=True)()
    scaled = torch.compile(lambda x, word: x * len(word), backend="eager", fullgraph=True)
    with torch._dynamo.config.patch(recompile_limit=1), pytest.raises(_internals.COMPILE_ERRORS):
        scaled(scaled(torch.ones(1), "a"), "ab")


def test_a_stock_layer_continues_from_the_states_that_it_is_given():
    stock = transformers.DynamicCache(config=models.shared("lfm2").config).layers
    assert _internals.state_count(stock[0]) == 1
    layer, conv, recurrent = _internals.new_state_layer(1), torch.ones(1, 1, 3), torch.zeros(1, 2)
    assert _internals.held_states(layer) == {}
    _internals.hold_state(layer, ("conv", 0), conv)
    _internals.hold_state(layer, ("recurrent", 0), recurrent)
    assert layer.update_conv_state(torch.full((1, 1, 2), 2.0)).tolist() == [[[1, 1, 1, 2, 2]]]
    layer.update_recurrent_state(torch.ones(1, 2))
    assert (conv.tolist(), recurrent.tolist()) == ([[[1, 2, 2]]], [[1, 1]])
    assert _internals.held_states(layer)["conv", 0] is conv


def test_the_positions_that_generate_gives_a_prompt():
    positions = _internals.generation_positions(models.shared("llama"), tokens(3, 0)[None], {})
    assert positions.tolist() == [[0, 1, 2]]
