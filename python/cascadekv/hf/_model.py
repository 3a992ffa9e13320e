"""What a model's configuration says about it, and switching its attention implementation."""

import contextlib
import inspect
import threading
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from .._cache import KVCache
from ..typing import DTypeLike, Scale

PAGE_SIZE = 16
_LAYER_TYPES = {"full_attention", "sliding_attention"}


class Model:
    """A model that passed the checks which need no forward pass. `call` starts each error message."""

    def __init__(self, call: str, module: Any) -> None:
        if not isinstance(module, transformers.PreTrainedModel) or not module.can_generate():
            raise TypeError(
                f"{call}: model is a {type(module).__name__}, expected a transformers model that can generate"
            )
        self.call = call
        self.module = module
        self.config = module.config.get_text_config(decoder=True)
        self.parameters = inspect.signature(module.forward).parameters
        # transformers renamed this argument after 5.17.
        self.cache_argument = "cache" if "cache" in self.parameters else "past_key_values"
        if cause := self._unsupported():
            raise self.refusal(cause)
        self.layers: int = self.config.num_hidden_layers
        q_heads = self.config.num_attention_heads
        self.kv_heads: int = getattr(self.config, "num_key_value_heads", None) or q_heads
        self.head_dim: int = getattr(self.config, "head_dim", None) or self.config.hidden_size // q_heads
        self.device: torch.device = module.device
        self.dtype: torch.dtype = module.dtype
        stock_layers = transformers.DynamicCache(config=self.config).layers
        #: By layer: the window that a stock cache keeps, whatever the mask says.
        self.kept_windows = dict(enumerate(getattr(layer, "sliding_window", None) for layer in stock_layers))
        self._rope_limits = self._find_rope_limits()

    def refusal(self, cause: str) -> ValueError:
        return ValueError(f"{self.call}: {type(self.module).__name__} is not supported: {cause}")

    def new_cache(
        self, kv_dtype: DTypeLike | None = None, k_scale: Scale | None = None, v_scale: Scale | None = None
    ) -> KVCache:
        return KVCache(
            layers=self.layers,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            dtype=self.dtype,
            device=self.device,
            page_size=PAGE_SIZE,
            kv_dtype=kv_dtype,
            k_scale=k_scale,
            v_scale=v_scale,
        )

    def check_length(self, tokens: int) -> None:
        for kind, limit in self._rope_limits:
            if tokens > limit:
                raise self.refusal(
                    f"its {kind} rotary embedding rescales past {limit} tokens, and a row has {tokens}"
                )

    def _unsupported(self) -> str | None:
        module, config = self.module, self.config
        if module.config.is_encoder_decoder:
            return "it is an encoder-decoder model"
        if getattr(config, "is_heterogeneous", False):
            return "its layers have configurations of their own"
        if getattr(config, "kv_lora_rank", None):
            return "it has a latent cache (multi-head latent attention)"
        if others := set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES:
            return f"it has {' and '.join(sorted(others))} layers"
        if getattr(module, "_is_stateful", False):
            return "it has recurrent state"
        if getattr(config, "num_kv_shared_layers", 0):
            return "its layers share keys and values"
        if not module.is_backend_compatible():
            return "it does not declare support for transformers' AttentionInterface"
        if missing := {"position_ids", "attention_mask", self.cache_argument} - self.parameters.keys():
            return f"its forward takes no {min(missing)}"
        for name in ("num_hidden_layers", "num_attention_heads", "hidden_size"):
            if not isinstance(getattr(config, name, None), int):
                return f"its configuration has no single {name}"
        devices = {parameter.device for parameter in module.parameters()}
        if len(devices) != 1 or module.device.type not in ("cpu", "cuda"):
            return (
                f"its weights are on {' and '.join(sorted(map(str, devices)))}, expected the CPU or one GPU"
            )
        if module.dtype not in (torch.float16, torch.bfloat16, torch.float32):
            return f"its dtype is {module.dtype}, expected float16, bfloat16 or float32"
        return None

    def _find_rope_limits(self) -> list[tuple[str, int]]:
        """Past these lengths a key depends on the longest row of its batch, so it cannot be shared."""
        ropes = getattr(self.config, "rope_parameters", None) or {}
        limits = []
        for rope in [ropes, *(value for value in ropes.values() if isinstance(value, dict))]:
            kind = rope.get("rope_type") or ""
            if "dynamic" in kind:
                limits.append((kind, self.config.max_position_embeddings))
            elif kind == "longrope":
                limits.append((kind, rope["original_max_position_embeddings"]))
        return limits


_switch_lock = threading.Lock()
#: By id of a configuration: its own implementation, and one entry for each call that has replaced it.
_switched: dict[int, tuple[str | None, list[str]]] = {}


@contextlib.contextmanager
def using_attention(model: Model, name: str) -> Iterator[None]:
    """Calls may overlap, from several threads: the last to leave restores the model."""
    config = model.config
    with _switch_lock:
        own, users = _switched.setdefault(id(config), (config._attn_implementation, []))
        if users and users[0] != name:
            raise ValueError(f"{model.call}: another call is running this model with {users[0]} attention")
        users.append(name)
        config._attn_implementation = {"": name}  # This form leaves sub-configurations alone.
    try:
        yield
    finally:
        with _switch_lock:
            users.pop()
            if not users:
                config._attn_implementation = {"": own}
                del _switched[id(config)]
