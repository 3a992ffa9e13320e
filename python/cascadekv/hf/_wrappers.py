"""Finds the transformers model inside the wrappers of torch and PEFT."""

import sys
from typing import Any

import torch

from ._internals import without_compile_wrapper

#: PEFT methods that live in the model's own layers and treat each token alone.
_ADAPTER_TYPES = {"ADALORA", "IA3", "LN_TUNING", "LOHA", "LOKR", "LORA", "OFT", "TRAINABLE_TOKENS", "VERA"}


def unwrap(model: Any) -> list[Any]:
    """`model`, then what it wraps, and so on to the innermost."""
    inner = _wrapped_by(model)
    return [model] if inner is model else [model, *unwrap(inner)]


def _wrapped_by(model: Any) -> Any:
    if isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return model.module
    if peft := sys.modules.get("peft"):  # Whoever holds a PEFT model has imported it.
        if isinstance(model, peft.PeftModel | peft.PeftMixedModel):
            return model.base_model
        if isinstance(model, torch.nn.Module) and type(model).__module__.startswith("peft.tuners."):
            return model.model
    return without_compile_wrapper(model)


def unsupported_adapter(nested: list[Any]) -> str | None:
    """Why one of the PEFT adapters of `unwrap`'s result cannot run, if any cannot."""
    for model in nested:
        configs = getattr(model, "peft_config", None)
        for name, config in configs.items() if isinstance(configs, dict) else ():
            if config.is_prompt_learning:
                return f"its adapter {name!r} adds virtual tokens (prompt tuning or prefix tuning)"
            if getattr(config, "alora_invocation_tokens", None):
                return f"its adapter {name!r} acts only after its invocation tokens (activated LoRA)"
            if (kind := config.peft_type.name) not in _ADAPTER_TYPES:
                return f"its adapter {name!r} is {kind}, expected one of {', '.join(sorted(_ADAPTER_TYPES))}"
    return None


def adapter_state(module: torch.nn.Module) -> list[str]:
    """Which adapters each PEFT layer applies, and how strongly. No tensor holds this."""
    return [
        repr([getattr(layer, name, None) for name in ("active_adapters", "disable_adapters", "scaling")])
        for layer in module.modules()
        if type(layer).__module__.startswith("peft.")
    ]
