"""Tiny random versions of every causal-LM and image-text-to-text model of the installed transformers."""

import contextlib
import inspect
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

from . import models

#: The names of their classes.
NAMES = sorted(
    {
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values(),
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values(),
    }
)

_VOCABULARY = 128  # Special tokens lie above the ones that prompts use.
_PATCHES = 4  # Along each side of an image.
_MOST_WEIGHTS = 30_000_000
_DEPTH = re.compile(r"(num_(hidden_|decoder_|encoder_)?|n_|(en|de)coder_)layers?|depth")
_WIDTH = re.compile(
    r"(hidden|embed|embedding|projection)_(size|dim)|codebook_dim|d_model|n_embd|out_hidden_size"
)
_HEADS = re.compile(r"(num|n)_(attention_)?heads?|(en|de)coder_attention_heads")
#: Upper bounds on other sizes.
_BOUNDS = {
    r".*vocab_size.*": _VOCABULARY,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|mlp_dim|n_inner|d_inner|d_ff|dff).*": 32,
    r"(base|latent)_channels": 32,
    r"(num|n|moe_num)_(local_|routed_)?experts|codebook_size|mm_tokens_per_image": 4,
    r"num_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace|max_window_layers": 1,
    r"sliding_window(_size)?|attention_window_size": models.WINDOW,
    r"(mamba_)?chunk_size|mamba_d_state|mamba_n_heads": 4,
    r"attention_chunk_size": models.CHUNK,
}
#: Values for fields that some configurations leave at None, although their models need them.
_UNSET = {
    "deepstack_layer_map": [],
    "is_decoder": True,
    "mlp_layer_types": ["dense", "sparse"],
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "vocabulary_map": {"<image>": _VOCABULARY - 1},
}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_COMPASS_ROPE = {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [4, 2, 2]}}}
_SECTIONS = {"rope_parameters": _ROPE | {"mrope_section": [2, 3, 3]}}
_VISION_LAYERS = {"adapter_config": {"vision_feature_layer": [1, 0]}}
_SHARED_KEYS = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
}
_GEMMA_4 = _SHARED_KEYS | {"per_layer_config": {"1": {"head_dim": 32}, "3": {"head_dim": 32}}}
#: By model type: fields that no general rule gets right.
_SPECIAL = {
    "apertus1p5": {
        "image_token_offset": _VOCABULARY - 8,
        "audio_token_offset": _VOCABULARY - 4,
        "text_config": {"output_vocab_size": None},
    },
    "bailing_hybrid": {"num_expert_group": 1},
    "bamba": {"attn_layer_indices": [1], "mamba_d_head": "auto"},
    "cohere_compass_text": _COMPASS_ROPE,
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {  # Its dictionary counts a layer's attention and MLP as two.
        "layer_types": ["sliding_attention", "mlp", "full_attention", "mlp", "full_attention", "mlp"],
        "num_hidden_layers": 6,
        **dict.fromkeys(["n_input_layers", "n_recurrent_layers", "n_output_layers"], 2),
    },
    "gemma3n_text": _SHARED_KEYS | {"activation_sparsity_pattern": [0.0] * 4, "intermediate_size": 32},
    "gemma4_text": _GEMMA_4,
    "gemma4_unified_text": _GEMMA_4,
    "falcon_h1": {"mamba_d_ssm": 32, "mamba_d_head": "auto"},
    "glm4v_moe_text": {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}},
    "glm4v_text": _SECTIONS,
    "granite4_vision": {"downsample_rate": "1/2", "vision_config": {"hidden_size": 64}},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"], "mamba_d_head": "auto"},
    "hrm_text": {"num_layers_per_stack": None},
    "hunyuan_vl_text": _SECTIONS,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "molmo2": _VISION_LAYERS,
    "molmo3": _VISION_LAYERS,
    "qwen2_5_omni_thinker": {"vision_start_token_id": _VOCABULARY - 1},
    "qwen2_5_vl_text": _SECTIONS,
    "qwen2_vl_text": _SECTIONS,
    "qwen3_omni_moe_thinker": {"vision_start_token_id": _VOCABULARY - 1},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "lru_width": 32},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"tie_word_embeddings": False, "attention_hidden_size": 64, "attention_head_dim": 32},
    "zamba2": {
        "attention_hidden_size": 64,
        "attention_head_dim": 32,
        "mamba_headdim": 8,
        "hybrid_layer_ids": [2],
    },
}


def default_config(name):
    return getattr(transformers, name).config_class()


def shrunk_config(name, head_dim):
    """With `head_dim=None` the heads keep their size, on which fields of some models depend."""
    default = default_config(name)
    return type(default).from_dict(_shrunk(default.to_dict(), head_dim))


def without_weights(name, config):
    with torch.device("meta"):
        return getattr(transformers, name)(config).eval()


def build(name, config, device):
    """Its weights have a deviation of 0.15, so that wrong keys change its tokens."""
    config._attn_implementation = config._experts_implementation = "eager"
    if (weights := without_weights(name, config).num_parameters()) > _MOST_WEIGHTS:
        raise MemoryError(f"it still has {weights} weights")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = getattr(transformers, name)(config).float()
        for parameter in model.parameters():
            # A vector keeps its initial value as its mean, which is 1 for most norms.
            parameter.copy_(0.15 * torch.randn_like(parameter) + (parameter if parameter.ndim < 2 else 0))
    model.generation_config = transformers.GenerationConfig(pad_token_id=models.PAD)
    return model.to(device).eval()


def image_inputs(model):
    """Two rows with equal tokens up to their different images, or None if no usual form suits the model."""
    config, arguments = model.config, inspect.signature(model.forward).parameters
    patch = getattr(getattr(config, "vision_config", None), "patch_size", None)
    if "pixel_values" not in arguments or not isinstance(patch, int):
        return None
    if "image_grid_thw" in arguments:
        others = {"image_grid_thw": torch.tensor([[1, 4, 8]] * 2)}
        shapes = [(64, 6 * patch**2), (64, 3 * patch**2), (64, 3, patch, patch)]
    else:
        others, shapes = (
            {},
            [(2, 3, _PATCHES * patch, _PATCHES * patch), (2, 1, 3, _PATCHES * patch, _PATCHES * patch)],
        )
    for shape in shapes:
        images = {"pixel_values": torch.randn(shape, generator=torch.Generator().manual_seed(0)), **others}
        images = {name: tensor.to(model.device) for name, tensor in images.items()}
        with contextlib.suppress(Exception):
            features = model.model.get_image_features(**images, return_dict=True).pooler_output
            count = sum(part.numel() // part.shape[-1] for part in features) // 2
            start = getattr(config, "vision_start_token_id", None) or 5
            head = [3, 4, start, *[config.image_token_id] * count, 6]
            inputs = models.left_padded([torch.tensor([*head, 8, 9]), torch.tensor([*head, 7])], model.device)
            for name in {"mm_token_type_ids", "token_type_ids"} & arguments.keys():
                inputs[name] = (inputs["input_ids"] == config.image_token_id).long()
            model.generate(**inputs, **images, max_new_tokens=2)
            return inputs | images
    return None


def _shrunk(fields, head_dim):
    """A configuration's dictionary, with two or three layers, two heads and small sizes."""
    sizes = {key: value for key, value in fields.items() if type(value) is int}
    depth, width, heads = (
        next((value for key, value in sizes.items() if pattern.fullmatch(key)), None)
        for pattern in (_DEPTH, _WIDTH, _HEADS)
    )
    head = head_dim or sizes.get("head_dim") or (width // heads if width and heads else 16)
    layers = _kept_layers(fields, depth)

    def shrink(key, value):
        if key == "head_dim":
            return head
        if key == "num_key_value_heads":
            return 2 if value == heads else 1
        if value is None or (key == "is_decoder" and not fields.get("is_encoder_decoder")):
            return _UNSET.get(key, value)
        if isinstance(value, dict) and key.endswith("config"):
            return _shrunk(value, head_dim)
        if isinstance(value, list) and len(value) == depth:
            return [value[layer] for layer in layers]
        if key not in sizes:
            return value
        if key == "image_size" and "patch_size" in sizes:
            return _PATCHES * sizes["patch_size"]
        if key.endswith(("token_id", "token_index")) and value >= _VOCABULARY:
            return models.VOCABULARY + value % (_VOCABULARY - models.VOCABULARY)
        if _DEPTH.fullmatch(key):
            return min(value, len(layers))
        if _WIDTH.fullmatch(key):
            return 2 * head
        if _HEADS.fullmatch(key):
            return 2
        return min([value, *(most for pattern, most in _BOUNDS.items() if re.fullmatch(pattern, key))])

    shrunk = {key: shrink(str(key), value) for key, value in fields.items()}
    for key, value in _SPECIAL.get(fields.get("model_type"), {}).items():
        shrunk[key] = shrunk[key] | value if key.endswith("config") and key != "per_layer_config" else value
    return shrunk


def _kept_layers(fields, depth):
    """The first two, and the first of each other kind that the configuration lists."""
    kept = {0, 1} if depth != 1 else {0}
    for key, value in fields.items():
        if isinstance(value, list) and len(value) == depth and ("type" in key or "rope" in key):
            kept |= {value.index(entry) for entry in value}
    return sorted(kept)
