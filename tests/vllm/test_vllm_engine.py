"""Greedy tokens through real vLLM, against its own back end."""

import pytest
import tiny_models
import torch
from engines import (
    GPU_RUNNER,
    IS_OLD_RELEASE,
    OPTIONS,
    OURS,
    SMOLLM,
    assert_same,
    attention_layers,
    generate,
    stories,
)

SPECULATING_RUNNER = None if IS_OLD_RELEASE else GPU_RUNNER
K_SCALE, V_SCALE = 2**-6, 2**-5


def test_smollm(stock_smollm):
    ours = generate(SMOLLM, OURS, stories())
    assert_same(ours, stock_smollm)
    assert max(step.sharers for step in ours.steps) == 4


def test_prefix_caching_with_chunked_prefill_in_mixed_batches(tiny, stock):
    ours = generate(tiny("llama"), OURS)
    assert_same(ours, stock("llama"))
    assert ours.cached_tokens == [0, 192, 128, 160, 128, 0]
    assert ours.steps[0].q_lens == [96]
    assert any(min(step.q_lens) == 1 and max(step.q_lens) > 1 for step in ours.steps)
    assert max(step.sharers for step in ours.steps) == 5


def test_small_pages_without_prefix_caching(tiny, stock):
    ours = generate(tiny("llama"), OURS, block_size=16, enable_prefix_caching=False)
    assert_same(ours, stock("llama"))
    assert max(step.sharers for step in ours.steps) == 1


@pytest.mark.parametrize("one_table", [False, True], ids=["a table for each window", "one table"])
def test_windows_and_soft_caps(tiny, stock, one_table):
    ours = generate(tiny("gemma2"), OURS, block_size=16, disable_hybrid_kv_cache_manager=one_table)
    assert_same(ours, stock("gemma2"))


@pytest.mark.skipif(IS_OLD_RELEASE, reason="it lacks the model")
def test_sinks(tiny, stock):
    assert_same(generate(tiny("granite_swa"), OURS), stock("granite_swa"))


def test_alibi(tiny, stock):
    assert_same(generate(tiny("bloom"), OURS), stock("bloom"))


@pytest.mark.skipif(IS_OLD_RELEASE, reason="latent attention is declined")
def test_latent_attention(tiny, stock):
    assert_same(generate(tiny("deepseek_v2"), OURS), stock("deepseek_v2"))


def graphs_of(*sizes):
    config = {"mode": "NONE", "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": list(sizes)}
    return {"enforce_eager": False, "compilation_config": {**OPTIONS["compilation_config"], **config}}


@pytest.mark.parametrize(
    "environment",
    [GPU_RUNNER, None][: 1 + IS_OLD_RELEASE],
    ids=lambda one: "runner-v2" if one else "runner-v1",
)
def test_graphs_with_async_scheduling(tiny, stock, environment):
    options = {"async_scheduling": True, "environment": environment, **graphs_of(2, 4, 8)}
    ours = generate(tiny("gemma2"), OURS, **options)
    assert_same(ours, stock("gemma2"))
    assert ours.replays >= 8
    assert [1] * 6 + [0] * 2 in [step.q_lens for step in ours.steps]


@pytest.mark.skipif(IS_OLD_RELEASE, reason="latent attention is declined")
def test_latent_attention_in_graphs(tiny, stock):
    ours = generate(tiny("deepseek_v2"), OURS, environment=GPU_RUNNER, **graphs_of(2, 8))
    assert_same(ours, stock("deepseek_v2"))
    assert ours.replays >= 8


@pytest.mark.parametrize("name", ["gemma2", "deepseek_v2"][: 2 - IS_OLD_RELEASE])
def test_a_traced_model_after_its_profiling_pass(tiny, stock, name):
    config = {
        **OPTIONS["compilation_config"],
        "mode": "DYNAMO_TRACE_ONCE",
        "backend": "eager",
        "cudagraph_mode": "NONE",
    }
    ours = generate(tiny(name), OURS, enforce_eager=False, compilation_config=config, change=expect_reserves)
    assert_same(ours, stock(name))


def expect_reserves(model):
    assert all(layer.impl._reserve is not None for layer in attention_layers(model))


def test_two_tensor_parallel_ranks(tiny, stock):
    ours = generate(tiny("gemma2"), OURS, tensor_parallel_size=2)
    assert_same(ours, stock("gemma2"))
    assert ours.layers == [{("CascadeKVImpl", 1)}] * 2


def test_speculation_by_a_draft_model(tiny, stock, tmp_path):
    # The model's own first layer drafts, so some drafts are accepted and some are not.
    drafter = tiny_models.save("llama", tmp_path, layers=1)
    drafts = {
        "method": "draft_model",
        "model": drafter,
        "num_speculative_tokens": 2,
        "attention_backend": OURS,
    }
    ours = generate(tiny("llama"), OURS, speculative_config=drafts, environment=SPECULATING_RUNNER)
    assert_same(ours, stock("llama"))
    assert any(step.q_lens[:2] == [3, 3] and step.sharers > 1 for step in ours.steps)


@pytest.mark.skipif(not IS_OLD_RELEASE, reason="Triton cannot interpret vLLM's n-gram kernel")
def test_speculation_by_ngrams_in_graphs(tiny):
    # Every token is in every prompt, so every request has drafts, and the batches are uniform.
    prompts = [[*range(tiny_models.VOCABULARY), last] for last in range(5, 10)]
    drafts = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    ours = generate(tiny("llama"), OURS, prompts, speculative_config=drafts, **graphs_of(3, 12, 24))
    assert_same(ours, generate(tiny("llama"), None, prompts))
    assert ours.replays >= 5
    assert [3] * 5 + [0] * 3 in [step.q_lens for step in ours.steps]


def set_scales(model):
    for layer in attention_layers(model):
        layer._k_scale.fill_(K_SCALE)
        layer._v_scale.fill_(V_SCALE)


def round_keys_and_values(model):
    def rounded(k, v):
        return [
            (x / s).clamp(-448, 448).to(torch.float8_e4m3fn).float() * s
            for x, s in ((k, K_SCALE), (v, V_SCALE))
        ]

    (layer,) = attention_layers(model)
    store, attend = layer.impl.do_kv_cache_update, layer.impl.forward
    # One release's stock back end stores them in one call, and the other's in the other.
    layer.impl.do_kv_cache_update = lambda _, k, v, *rest: store(layer, *rounded(k, v), *rest)
    layer.impl.forward = lambda _, q, k, v, *rest, **named: attend(layer, q, *rounded(k, v), *rest, **named)


def test_a_float8_cache_with_scales(tmp_path):
    # A second layer's keys would differ in their last bits, and so round to other values.
    model = tiny_models.save("llama", tmp_path, layers=1)
    ours = generate(model, OURS, kv_cache_dtype="fp8", change=set_scales)
    assert_same(ours, generate(model, None, change=round_keys_and_values))
