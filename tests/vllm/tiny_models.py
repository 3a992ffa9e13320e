"""Models with random weights, large enough that a wrong key changes the tokens."""

import torch
import transformers

VOCABULARY = 256
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "initializer_range": 0.1,
    "tie_word_embeddings": False,
}
DECODER = {
    **COMMON,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 512,
}
CONFIGS = {
    "llama": DECODER,
    # One layer has a window, which ends inside a page. Both have a soft cap.
    "gemma2": {
        **DECODER,
        "sliding_window": 50,
        "attn_logit_softcapping": 2.0,
        "query_pre_attn_scalar": 48,
        "tie_word_embeddings": True,
        "initializer_range": 0.05,
    },
    # Sinks.
    "granite_swa": {
        **DECODER,
        "sliding_window": 50,
        "layer_types": ["sliding_attention", "full_attention"],
        "attention_multiplier": 0.06,
    },
    # Latent attention, without experts.
    "deepseek_v2": {
        **DECODER,
        "num_key_value_heads": 4,
        "kv_lora_rank": 512,
        "q_lora_rank": None,
        "qk_nope_head_dim": 64,
        "qk_rope_head_dim": 64,
        "v_head_dim": 64,
        "first_k_dense_replace": 2,
    },
    # ALiBi.
    "bloom": {**COMMON, "n_layer": 2, "n_head": 4, "tie_word_embeddings": True},
}


def save(name, folder, layers=None):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **CONFIGS[name])
    model = transformers.AutoModelForCausalLM.from_config(config)
    for key, weight in model.named_parameters():
        # Else the sinks weigh nothing, and tied embeddings make a model repeat its last token.
        if key.endswith(("sinks", "post_attention_layernorm.weight", "post_feedforward_layernorm.weight")):
            torch.nn.init.uniform_(weight, 2, 8)
    if layers:
        model.model.layers, config.num_hidden_layers = model.model.layers[:layers], layers
    model.save_pretrained(folder)
    return str(folder)
