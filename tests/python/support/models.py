"""Tiny random Hugging Face models, prompts for them, and what their own eager attention generates."""

import copy
import functools

import torch
import transformers
from cascadekv import hf

VOCABULARY = 97
PAD = 0
WINDOW = 11
LOGITS = {"return_dict_in_generate": True, "output_logits": True}

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,  # Large enough that attention is far from uniform.
    "pad_token_id": PAD,
    "bos_token_id": None,
    "eos_token_id": None,
}
_MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
FAMILIES = {
    "llama": {},
    "qwen2": {**_MIXED, "use_sliding_window": True},
    "qwen3": {"head_dim": 32},
    "mistral": {"sliding_window": WINDOW},
    "gemma2": {**_MIXED, "head_dim": 64, "query_pre_attn_scalar": 24, "attn_logit_softcapping": 2.0},
    "gemma3_text": {**_MIXED, "head_dim": 32, "query_pre_attn_scalar": 24},
    "gpt2": {"num_key_value_heads": 4, "scale_attn_by_inverse_layer_idx": True},
    "gpt_oss": {**_MIXED, **_EXPERTS, "head_dim": 64, "max_position_embeddings": 131072},
    # These two give their window only to the mask function.
    "qwen2_moe": {
        **_MIXED,
        "use_sliding_window": True,
        "num_experts": 2,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
    },
    "phimoe": {**_EXPERTS, "sliding_window": WINDOW},
}
CHUNK = 16
_SHARING = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": WINDOW,
    "num_kv_shared_layers": 2,
    "head_dim": 16,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 8,
}
_DENSE = {"mlp_layer_types": ["dense", "dense"], "first_k_dense_replace": 2}
_LATENT = {
    **_DENSE,
    "num_key_value_heads": 4,
    "q_lora_rank": 24,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
}
_DELTA = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
#: Families whose layers are not all alike, or keep something other than keys and values.
UNUSUAL = {
    "gemma4_text": {
        **_SHARING,
        "global_head_dim": 32,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
    },
    "gemma3n_text": {**_SHARING, "laurel_rank": 4, "activation_sparsity_pattern": [0.0] * 4},
    "mimo_v2_flash": {**_MIXED, "mlp_layer_types": ["dense", "dense"], "head_dim": 48, "v_head_dim": 32},
    "llama4_text": {
        "head_dim": 16,
        "intermediate_size_mlp": 32,
        "num_local_experts": 2,
        "attention_chunk_size": CHUNK,
        "no_rope_layers": [1, 0],
    },
    "deepseek_v3": _LATENT,
    "glm4_moe_lite": _LATENT,
    "qwen3_5_text": _DELTA,
    "qwen3_next": {**_DELTA, "mlp_only_layers": [0, 1, 2]},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
    "nemotron_h": {
        "num_hidden_layers": 4,
        "layers_block_type": ["mamba", "attention", "mlp", "mamba"],
        "head_dim": 16,
        "mamba_num_heads": 4,
        "mamba_head_dim": 8,
        "ssm_state_size": 8,
        "n_groups": 2,
        "chunk_size": 8,
    },
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 0,
        "shared_intermediate_size": 32,
        "mamba_n_heads": 8,
        "mamba_d_state": 8,
        "mamba_chunk_size": 8,
    },
}


def fields(family):
    return {**_COMMON, **(FAMILIES | UNUSUAL).get(family, {})}


def build(family, device="cpu", **changes):
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(fields(family) | changes))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation="eager", experts_implementation="eager"
        )
    return model.to(device).eval()


#: One model for all the tests that leave it as it is.
shared = functools.cache(build)


def tokens(count, seed):
    return torch.randint(1, VOCABULARY, (count,), generator=torch.Generator().manual_seed(seed))


def forest():
    """Rows with nested prefixes, a repeat, a prefix of others, an unrelated row and a single token."""
    root, branch = tokens(37, 1), tokens(18, 2)
    first = torch.cat([root, branch, tokens(3, 3)])
    others = [torch.cat([root, branch, tokens(7, 4)]), torch.cat([root, tokens(5, 5)])]
    return [first, tokens(20, 6), *others, first, root[:20], tokens(1, 7)]


def left_padded(rows, device):
    width = max(map(len, rows))
    ids = torch.stack([torch.nn.functional.pad(row, (width - len(row), 0), value=PAD) for row in rows])
    mask = torch.stack([torch.arange(width) >= width - len(row) for row in rows])
    return {"input_ids": ids.to(device), "attention_mask": mask.long().to(device)}


def alone(model, prompt, **options):
    """The new tokens of stock generation from one unpadded row."""
    return model.generate(**left_padded([prompt], model.device), **options)[:, len(prompt) :]


def as_lists(answers):
    return [answer.tolist() for answer in answers]


def check_tokens(actual, expected):
    assert type(actual) is type(expected)
    assert torch.equal(actual.sequences, expected.sequences)


def check_logits(actual, expected):
    torch.testing.assert_close(torch.stack(actual.logits), torch.stack(expected.logits), rtol=0, atol=1e-4)


def check_against_eager(model, inputs, held_as=None, **options):
    """`held_as` is the wrapper in which `hf.generate` gets the model, if any."""
    expected = model.generate(**inputs, **LOGITS, **options)
    actual = hf.generate(model if held_as is None else held_as, **inputs, **LOGITS, **options)
    check_tokens(actual, expected)
    check_logits(actual, expected)


def forced(inputs, steps):
    """Options that lead every run through the same tokens, so that its logits can be compared."""
    width = inputs["input_ids"].shape[1]
    return {"max_new_tokens": steps, "prefix_allowed_tokens_fn": lambda row, ids: [len(ids) - width + 1]}
