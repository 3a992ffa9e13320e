"""Ways to draw many samples of one prompt `[1, tokens]`. Each prefills it once."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import transformers
from cascadekv import hf

OURS = "cascadekv"


def _ours(model: Any, prompt: torch.Tensor, samples: int, **options: Any) -> None:
    hf.generate(model, prompt, torch.ones_like(prompt), num_return_sequences=samples, **options)


def resume_copies(model: Any, prompts: torch.Tensor, samples: int, **options: Any) -> Any:
    """Stock `generate`, from a `DynamicCache` with `samples` copies of each prefilled prompt."""
    cache = _prefilled(model, prompts)
    cache.reorder_cache(torch.arange(len(prompts), device=prompts.device).repeat_interleave(samples))
    return _resume(model, prompts, samples, cache, options)


def _static(model: Any, prompt: torch.Tensor, samples: int, *, compiles: bool, **options: Any) -> None:
    length = prompt.shape[1] + options["max_new_tokens"]
    cache = transformers.StaticCache(config=model.config, max_cache_len=length)
    layers = _prefilled(model, prompt).layers
    for index in range(len(layers)):
        layer = layers.pop(0)
        cache.update(layer.keys.expand(samples, -1, -1, -1), layer.values.expand(samples, -1, -1, -1), index)
    _resume(model, prompt, samples, cache, options | {"disable_compile": not compiles})


def _prefilled(model: Any, prompt: torch.Tensor) -> Any:
    cache = transformers.DynamicCache(config=model.config)
    model(prompt[:, :-1], logits_to_keep=1, use_cache=True, **_as_argument(model, cache))
    return cache


def _resume(model: Any, prompt: torch.Tensor, samples: int, cache: Any, options: dict[str, Any]) -> Any:
    rows = prompt.repeat_interleave(samples, 0)
    return model.generate(rows, attention_mask=torch.ones_like(rows), **_as_argument(model, cache), **options)


def _as_argument(model: Any, cache: Any) -> dict[str, Any]:
    return {"cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values": cache}


RECIPES: dict[str, Callable[..., Any]] = {
    OURS: _ours,
    "static": functools.partial(_static, compiles=False),
    "static-compiled": functools.partial(_static, compiles=True),  # transformers compiles only on a GPU.
    "dynamic": resume_copies,
}
