"""What cascadekv.hf cannot compute exactly, it refuses by name."""

import sys

import pytest
import torch
import transformers
from cascadekv import hf
from cascadekv.hf import _forward
from support import models
from support.models import check_against_eager, left_padded, tokens

PROMPT = tokens(20, 0)[None]


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("llama4_text", {"attention_chunk_size": 24}, "chunks of 24, expected a multiple of 16"),
        ("bloom", {}, "AttentionInterface"),
        ("diffllama", {}, "other keys and values"),
        ("opt", {"ffn_dim": 32, "num_key_value_heads": 4}, "positions from the cache's length"),
        ("doge", {}, "computes with its attention mask"),
        ("llama", {"sliding_window": 8}, "caches a sliding_window of 8, but its mask has None"),
        ("lfm2", {"layer_types": ["conv", "conv"]}, "no attention layers"),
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
        return _forward._attention(module, q, k, v, mask, **options)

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
        {"compile_config": transformers.CompileConfig()},
        {"custom_generate": print},
        {"guidance_scale": 2.0},
        {"inputs_embeds": torch.zeros(1, 20, 64)},
        {"max_new_tokenz": 3},
        {"output_attentions": True},
        {"output_hidden_states": True},
        {"past_key_values": object()},
        {"position_ids": PROMPT},
        {"prompt_lookup_num_tokens": 3},
        {"synced_gpus": True},
        {"token_type_ids": torch.ones_like(PROMPT)},
        {"use_cache": False},
    ],
    ids=lambda option: next(iter(option)),
)
def test_unsupported_options(option):
    with pytest.raises(ValueError, match=f"hf.generate: .*{next(iter(option))}.* not supported"):
        hf.generate(models.shared("llama"), PROMPT, **option)


@pytest.mark.parametrize(
    "option", [{"prompt_lookup_num_tokens": 3}, {"cache_implementation": "static"}], ids=min
)
def test_options_are_also_refused_inside_a_config(option):
    config = transformers.GenerationConfig(**option)
    with pytest.raises(ValueError, match=f"{min(option)}=.* is not supported"):
        hf.generate(models.shared("llama"), PROMPT, generation_config=config)


@pytest.mark.parametrize("name", ["output_scores", "output_logits", "return_dict_in_generate"])
def test_a_document_refuses_outputs_that_it_cannot_return(name):
    model = models.build("llama")
    document = hf.prefill(model, PROMPT)
    for options in ({name: True}, {"generation_config": transformers.GenerationConfig(**{name: True})}):
        with pytest.raises(ValueError, match=f"Document.generate: {name} is not supported"):
            document.generate([[1]], **options)
    setattr(model.generation_config, name, True)  # A checkpoint's default is not the caller's request.
    assert len(document.generate([[1]], max_new_tokens=2)[0]) == 2


def test_token_types_are_refused_where_even_zeros_change_the_logits():
    with pytest.raises(ValueError, match="token_type_ids change its logits"):
        hf.generate(models.shared("gpt2"), PROMPT, token_type_ids=torch.zeros_like(PROMPT))


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8, "factor": 2.0}


@pytest.mark.parametrize("rope", [{}, {"rope_parameters": LONGROPE}], ids=["default", "longrope"])
def test_phi3_is_refused_at_its_original_length_and_as_early_as_that_is_certain(rope):
    model, passes = models.build("phi3", original_max_position_embeddings=24, **rope), []
    check_against_eager(model, left_padded([PROMPT[0]], "cpu"), max_new_tokens=5)
    end = int(hf.generate(model, PROMPT, max_new_tokens=2)[0, -1])
    assert hf.generate(model, PROMPT, max_new_tokens=50, eos_token_id=end).shape[1] <= 22
    model.register_forward_hook(lambda *_: passes.append(1))
    for options, is_certain in [
        ({"max_new_tokens": 6}, True),
        ({"max_length": 26}, True),
        ({}, True),
        ({"max_new_tokens": 50, "min_new_tokens": 6, "eos_token_id": end}, True),
        ({"max_new_tokens": 50, "eos_token_id": end, "suppress_tokens": [end]}, False),
    ]:
        with pytest.raises(ValueError, match=r"past 24 tokens \(original_max_position_embeddings\)"):
            hf.generate(model, PROMPT, **options)
        assert (not passes) == is_certain


def test_an_option_that_transformers_rejects_costs_no_forward_pass():
    model, passes = models.build("llama"), []
    model.register_forward_hook(lambda *_: passes.append(1))
    with pytest.raises(ValueError, match="temperature"):
        hf.generate(model, PROMPT, do_sample=True, temperature=-1.0)
    assert not passes


@pytest.mark.parametrize(
    ("family", "change", "cause"),
    [
        ("gpt2", lambda inputs: {"position_ids": None}, "discards position_ids"),
        ("llama", lambda inputs: {"position_ids": inputs["position_ids"] + 1}, "does not number each row's"),
        ("llama", lambda inputs: {"input_ids": inputs["input_ids"].repeat(1, 2)}, "adds tokens of its own"),
        ("llama", lambda inputs: {"language_ids": PROMPT}, "passes language_ids to its forward"),
    ],
)
def test_a_generate_that_prepares_other_inputs_than_the_runner(family, change, cause):
    model = models.build(family)

    def prepare(*arguments, stock=model.prepare_inputs_for_generation, **kwargs):
        inputs = stock(*arguments, **kwargs)
        return inputs | change(inputs)

    model.prepare_inputs_for_generation = prepare
    with pytest.raises(ValueError, match=f"is not supported: its generate {cause}"):
        hf.generate(model, PROMPT, max_new_tokens=2)


def test_gradient_checkpointing_runs_or_is_named():
    """Some versions of transformers turn the cache off for it even without gradients."""
    model = models.build("llama").train()
    model.gradient_checkpointing_enable()
    try:
        outcome = hf.generate(model, PROMPT, max_new_tokens=3).tolist()
    except ValueError as error:
        outcome = str(error).split(": ")[-1]
    right = models.shared("llama").generate(PROMPT, max_new_tokens=3).tolist()
    assert outcome in (right, "gradient checkpointing turns its cache off; call model.eval()")


def test_a_replaced_generate_is_refused():
    model = models.build("llama")
    model.generate = model.generate  # What undoing a patch leaves behind.
    check_against_eager(model, left_padded([PROMPT[0]], "cpu"), max_new_tokens=2)
    model.generate = lambda **_: PROMPT
    with pytest.raises(ValueError, match="its generate has been replaced"):
        hf.generate(model, PROMPT)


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
        (TypeError, "both inputs and input_ids", lambda: hf.generate(model, PROMPT, inputs=PROMPT)),
        (TypeError, "prefill_chunk_size is 1.5", lambda: hf.generate(model, PROMPT, prefill_chunk_size=1.5)),
        (ValueError, "prefill_chunk_size is 0", lambda: hf.generate(model, PROMPT, prefill_chunk_size=0)),
    ]:
        with pytest.raises(error, match=message):
            call()
