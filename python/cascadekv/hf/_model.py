"""The user's model, and the checks on it that need no forward pass."""

import inspect
from typing import Any

import torch
import transformers

from . import _internals
from ._wrappers import unsupported_adapter, unwrap

_LAYER_TYPES = {"full_attention", "sliding_attention"}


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
        q_heads = self.config.num_attention_heads
        self.kv_heads: int = getattr(self.config, "num_key_value_heads", None) or q_heads
        self.head_dim: int = getattr(self.config, "head_dim", None) or self.config.hidden_size // q_heads
        self.device: torch.device = module.device
        self.has_compiled_parts = any(map(_internals.is_compiled, module.modules()))
        stock_layers = transformers.DynamicCache(config=self.config).layers
        #: By layer: the window that a stock cache keeps, whatever the mask says.
        self.kept_windows = dict(enumerate(getattr(layer, "sliding_window", None) for layer in stock_layers))
        ropes = getattr(self.config, "rope_parameters", None) or {}
        #: The parameters of each kind of rotary embedding that it has.
        self.ropes = [r for r in (ropes, *ropes.values()) if isinstance(r, dict) and "rope_type" in r]

    def refusal(self, cause: str) -> ValueError:
        return ValueError(f"{self.call}: {type(self.module).__name__} is not supported: {cause}")

    def check_attends_in(self, dtype: torch.dtype, layer: int, q: torch.Tensor) -> None:
        if q.dtype != dtype:
            raise self.refusal(f"layer {layer} attends in {q.dtype}, expected {dtype}")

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
        if getattr(config, "is_heterogeneous", False):
            return "its layers have configurations of their own"
        if getattr(config, "kv_lora_rank", None):
            return "it has a latent cache (multi-head latent attention)"
        if others := set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES:
            return f"it has {' and '.join(sorted(others))} layers"
        if getattr(config, "num_kv_shared_layers", 0):
            return "its layers share keys and values"
        if not module.is_backend_compatible():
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
