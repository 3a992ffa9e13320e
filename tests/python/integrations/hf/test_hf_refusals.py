"""What cascadekv.hf cannot compute exactly, it refuses by name."""

import sys

import pytest
import torch
import transformers
from cascadekv import hf
from cascadekv.hf import _bridge
from support import models
from support.models import tokens

PROMPT = tokens(20, 0)[None]


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("llama4_text", {"intermediate_size_mlp": 32, "num_local_experts": 2}, "chunked_attention layers"),
        ("deepseek_v3", {"num_key_value_heads": 4}, "latent cache"),
        ("bloom", {}, "AttentionInterface"),
        ("diffllama", {}, "other keys and values"),
        ("doge", {}, "computes with its attention mask"),
        ("llama", {"sliding_window": 8}, "caches a sliding_window of 8, but its mask has None"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "conv layers"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "neither causal nor"),
        ("llama", {"is_causal": False}, "neither causal nor"),
        (
            "llama",
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}, "max_position_embeddings": 22},
            "dynamic rotary embedding rescales past 22 tokens",
        ),
    ],
)
def test_unsupported_models(family, changes, cause):
    model = models.build(family, **changes)
    with pytest.raises(ValueError, match=f"hf.generate: {type(model).__name__} is not supported: .*{cause}"):
        hf.generate(model, PROMPT, max_new_tokens=5)
    assert model.config._attn_implementation == "eager"


def test_unsupported_states_of_a_model():
    with pytest.raises(ValueError, match=r"dropout; call model\.eval"):
        hf.prefill(models.build("gpt2").train(), PROMPT)
    with pytest.raises(ValueError, match=r"its dtype is torch\.float64"):
        hf.verify(models.build("llama").double())
    with pytest.raises(ValueError, match="weights are on meta"):
        hf.prefill(models.build("llama", "meta"), PROMPT)
    with torch.autocast("cpu"), pytest.raises(ValueError, match="turn autocast off"):
        hf.prefill(models.shared("llama"), PROMPT)
    with pytest.raises(TypeError, match="model is a Linear"):
        hf.generate(torch.nn.Linear(1, 1), PROMPT)


@pytest.mark.parametrize(
    ("cause", "change"),
    [
        ("its attention takes position_bias", lambda k, options: (k, options | {"position_bias": k})),
        ("other keys and values than those that it caches", lambda k, options: (2 * k, options)),
        ("sliding_window 4, but its mask has None", lambda k, options: (k, options | {"sliding_window": 4})),
    ],
)
def test_attention_calls_that_would_be_computed_wrongly(monkeypatch, cause, change):
    def changed(module, q, k, v, mask, **options):
        k, options = change(k, options)
        return _bridge._attention(module, q, k, v, mask, **options)

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "cascadekv", changed)
    with pytest.raises(ValueError, match=cause):
        hf.prefill(models.shared("llama"), PROMPT)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_verify_notices_attention_that_only_the_eager_function_knows(monkeypatch, dtype):
    model = models.build("llama").to(dtype)
    source = sys.modules[type(model).__module__]
    eager = source.eager_attention_forward
    monkeypatch.setattr(source, "eager_attention_forward", lambda m, q, *a, **k: eager(m, 2 * q, *a, **k))
    with pytest.raises(RuntimeError, match=r"hf\.verify: the logits of LlamaForCausalLM differ"):
        hf.verify(model)


@pytest.mark.parametrize(
    "option",
    [
        {"assistant_model": object()},
        {"cache_implementation": "static"},
        {"custom_generate": print},
        {"guidance_scale": 2.0},
        {"inputs_embeds": torch.zeros(1, 20, 64)},
        {"max_new_tokenz": 3},
        {"output_attentions": True},
        {"output_hidden_states": True},
        {"past_key_values": object()},
        {"position_ids": PROMPT},
        {"prompt_lookup_num_tokens": 3},
        {"use_cache": False},
    ],
    ids=lambda option: next(iter(option)),
)
def test_unsupported_options(option):
    with pytest.raises(ValueError, match=f"hf.generate: .*{next(iter(option))}.* is not supported"):
        hf.generate(models.shared("llama"), PROMPT, **option)


def test_options_are_also_refused_inside_a_config():
    config = transformers.GenerationConfig(prompt_lookup_num_tokens=3)
    with pytest.raises(ValueError, match="prompt_lookup_num_tokens=3 is not supported"):
        hf.generate(models.shared("llama"), PROMPT, generation_config=config)


def test_bad_inputs():
    model, ones = models.shared("llama"), torch.ones_like(PROMPT)
    document = hf.prefill(model, PROMPT)
    for error, message, call in [
        (TypeError, "input_ids is a list", lambda: hf.generate(model, [[1, 2]])),
        (TypeError, "input_ids is a tensor of torch.float32", lambda: hf.generate(model, PROMPT.float())),
        (ValueError, r"input_ids has shape \[20\]", lambda: hf.generate(model, PROMPT[0])),
        (ValueError, "input_ids holds 97, expected 0 to 96", lambda: hf.generate(model, 97 * ones)),
        (ValueError, "attention_mask has shape", lambda: hf.generate(model, PROMPT, ones[:, 1:])),
        (ValueError, "other values than 0 and 1", lambda: hf.generate(model, PROMPT, 2 * ones)),
        (ValueError, "row 0 ends in padding", lambda: hf.generate(model, PROMPT, ones.cumsum(1) < 9)),
        (ValueError, r"input_ids has shape \[2, 20\]", lambda: hf.prefill(model, PROMPT.repeat(2, 1))),
        (ValueError, "input_ids is empty", lambda: hf.prefill(model, PROMPT[:, :0])),
        (TypeError, r"questions\[0\] is a str", lambda: document.generate(["Why?"])),
        (ValueError, r"questions\[0\] has shape \[\]", lambda: document.generate(PROMPT[0])),
        (ValueError, "return_dict_in", lambda: document.generate([[1]], return_dict_in_generate=True)),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_a_document_is_refused_once_the_weights_change():
    model = models.build("llama")
    document = hf.prefill(model, PROMPT)
    with torch.no_grad():
        model.model.layers[0].self_attn.k_proj.weight.mul_(2)
    with pytest.raises(ValueError, match="weights changed or moved after prefill"):
        document.generate([[1]], max_new_tokens=1)
