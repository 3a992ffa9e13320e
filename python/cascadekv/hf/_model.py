"""The user's model, and the checks on it that need no forward pass."""

import copy
import inspect
import types
from typing import Any

import torch
import transformers

from . import _internals
from ._wrappers import unsupported_adapter, unwrap

#: The attribute that marks the `generate` which `enable` gives a model.
ENABLED = "shares_prefixes"

_LAYER_TYPES_WITH_STATE = {"conv", "linear_attention", "hybrid", "hybrid_sliding"}
_LAYER_TYPES = {
    *("full_attention", "sliding_attention", "chunked_attention"),
    *_LAYER_TYPES_WITH_STATE,
    *("mlp", "moe"),  # Without attention.
}
#: Fields that make some layer's keys and values other than `[num_key_value_heads, head_dim]` of its own.
_UNUSUAL_FIELDS = (
    "attention_chunk_size",
    "is_heterogeneous",
    "kv_lora_rank",
    "kv_sharing_modes",
    "num_kv_shared_layers",
    "v_head_dim",
)


class Model:
    """A model that passed the static checks. `call` is the public name that starts each error message."""

    def __init__(self, call: str, given: Any) -> None:
        nested = unwrap(given)
        module = nested[-1]
        if not isinstance(module, transformers.PreTrainedModel) or not module.can_generate():
            raise TypeError(
                f"{call}: model is a {type(module).__name__}, expected a transformers model that can generate"
            )
        self.call = call
        self.module = module
        self.config = module.config.get_text_config(decoder=True)
        #: A PEFT wrapper may have its own, which its `generate` prefers.
        self.generation_config = next(m.generation_config for m in nested if hasattr(m, "generation_config"))
        #: The arguments that `forward` takes by name.
        self.arguments = inspect.signature(type(module).forward).parameters.keys()
        # transformers renamed this argument after 5.17.
        self.cache_argument = "cache" if "cache" in self.arguments else "past_key_values"
        if cause := unsupported_adapter(nested) or self._unsupported_design() or self._unsupported_weights():
            raise self.refusal(cause)
        self.layers: int = self.config.num_hidden_layers
        self.device: torch.device = module.device
        self.has_compiled_parts = any(map(_internals.is_compiled, module.modules()))
        stock_layers = transformers.DynamicCache(config=self.config).layers
        #: The layers that store keys, in order.
        self.key_layers = [
            i for i, one in enumerate(stock_layers) if isinstance(one, transformers.DynamicLayer)
        ]
        if not self.key_layers:
            raise self.refusal("it has no attention layers")
        kinds = getattr(self.config, "layer_types", None) or ()
        #: By layer that has recurrent or convolution states: how many of each.
        self.state_layers = {
            i: _internals.state_count(stock_layers[i])
            for i, kind in enumerate(kinds)
            if kind in _LAYER_TYPES_WITH_STATE
        }
        self.has_uniform_layers = not (
            any(getattr(self.config, name, None) for name in _UNUSUAL_FIELDS) or self.state_layers
        )
        #: Whether it marks the blocks of images in every mask, even of text.
        self.marks_images = getattr(self.config, "use_bidirectional_attention", None) == "vision"
        self.latent_rank: int | None = getattr(self.config, "kv_lora_rank", None)
        #: Whether queries are scaled by their position, which the layers take from the cache's length.
        self.scales_by_position = bool(getattr(self.config, "attn_temperature_tuning", False))
        #: By layer: the window that a stock cache keeps, whatever the mask says.
        self.kept_windows = dict(enumerate(getattr(layer, "sliding_window", None) for layer in stock_layers))
        ropes = getattr(self.config, "rope_parameters", None) or {}
        #: The parameters of each kind of rotary embedding that it has.
        self.ropes = [r for r in (ropes, *ropes.values()) if isinstance(r, dict) and "rope_type" in r]

    def refusal(self, cause: str) -> ValueError:
        return ValueError(f"{self.call}: {type(self.module).__name__} is not supported: {cause}")

    def stand_in(self) -> Any:
        """A copy to run `generate` on, so that the user's model does not change."""
        twin = _shallow_copy(self.module)
        if is_enabled(twin):
            del twin.generate
        twin.generation_config = self.generation_config
        if getattr(twin.generate, "__self__", None) is not twin:
            raise self.refusal("its generate has been replaced")
        return twin

    def check_length(self, tokens: int) -> None:
        """Refuses a length at which a key would depend on the longest row of its batch."""
        for rope in self.ropes:
            if "dynamic" in (kind := rope["rope_type"]):
                name, limit = "max_position_embeddings", self.config.max_position_embeddings
            elif kind == "longrope":
                name, limit = "original_max_position_embeddings", rope["original_max_position_embeddings"]
            else:
                continue
            if tokens > limit:
                raise self.refusal(
                    f"its {kind} rotary embedding rescales past {limit} tokens ({name}), "
                    f"and a row would have {tokens}"
                )

    def _unsupported_design(self) -> str | None:
        module, config = self.module, self.config
        if module.config.is_encoder_decoder:
            return "it is an encoder-decoder model"
        kinds = set(getattr(config, "layer_types", None) or ())
        if others := kinds - _LAYER_TYPES:
            return f"it has {' and '.join(sorted(others))} layers"
        # Hybrids seldom declare it, but their attention layers use it. Each pass checks that they do.
        if not (module.is_backend_compatible() or kinds & _LAYER_TYPES_WITH_STATE):
            return "it does not declare support for transformers' AttentionInterface"
        if missing := {"position_ids", "attention_mask", self.cache_argument} - self.arguments:
            return f"its forward takes no {min(missing)}"
        for name in ("num_hidden_layers", "num_attention_heads", "hidden_size"):
            if not isinstance(getattr(config, name, None), int):
                return f"its configuration has no single {name}"
        return None

    def _unsupported_weights(self) -> str | None:
        module = self.module
        devices = {parameter.device for parameter in module.parameters()}
        if len(devices) != 1 or module.device.type not in ("cpu", "cuda"):
            names = " and ".join(sorted(map(str, devices)))
            return f"its weights are on {names}, expected the CPU or one GPU"
        if module.dtype not in (torch.float16, torch.bfloat16, torch.float32):
            return f"its dtype is {module.dtype}, expected float16, bfloat16 or float32"
        return None


def is_enabled(module: Any) -> bool:
    return hasattr(vars(module).get("generate"), ENABLED)


def _shallow_copy(module: Any) -> Any:
    """Shares the layers and weights. What `generate` stores, such as `rope_deltas`, stays on the copy."""
    twin = copy.copy(module)
    for name, value in vars(module).items():
        if isinstance(value, dict):
            vars(twin)[name] = value.copy()
        elif isinstance(value, types.MethodType) and value.__self__ is module:
            vars(twin)[name] = types.MethodType(value.__func__, twin)
    for name, child in module.named_children():
        if isinstance(child, transformers.PreTrainedModel):
            setattr(twin, name, _shallow_copy(child))
    return twin
