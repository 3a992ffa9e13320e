"""The options of `model.generate`: which pass through, and which are refused."""

import math
import numbers
import operator
from collections.abc import Mapping
from typing import Any

import torch
import transformers

from ._forward import run_model
from ._images import IMAGE_INPUTS, TOKEN_TYPES
from ._model import Model

#: Greedy decoding of one sequence with no early end, whatever the model's generation config says.
GREEDY = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "eos_token_id": None,
    "stop_strings": None,
}
#: Arguments of `generate` that are not fields of a GenerationConfig.
_ARGUMENTS = {
    "generation_config",
    "logits_processor",
    "prefix_allowed_tokens_fn",
    "stopping_criteria",
    "streamer",
    "synced_gpus",
    "tokenizer",
}
#: Options that need another cache or decoding loop, each with the value that turns it off, as None does.
_REFUSED = {
    "assistant_early_exit": None,
    "constraints": None,
    "dola_layers": None,
    "force_words_ids": None,
    "guidance_scale": 1,
    "num_beam_groups": 1,
    "output_attentions": False,
    "output_hidden_states": False,
    "penalty_alpha": 0,
    "prompt_lookup_num_tokens": None,
    "synced_gpus": False,
    "token_healing": False,
    "use_mtp": False,
}
#: Options that choose a stock cache or compile for one, and what `generate` must see in them.
_CACHE_CHOICES = {
    "use_cache": True,
    "cache_implementation": None,
    "cache_config": None,
    "compile_config": None,
    "max_cache_len": None,
}
#: What `generate` takes when no option limits the length.
_DEFAULT_NEW_TOKENS = 20


class Options:
    """The checked options of one call."""

    def __init__(self, model: Model, given: dict[str, Any]) -> None:
        self._model = model
        #: `generate` does not get these, and takes the placeholders for text.
        self.images = image_inputs(model, given)
        self.given = {
            name: value for name, value in given.items() if name not in (*TOKEN_TYPES, *IMAGE_INPUTS)
        }
        #: Options that `generate` gets in place of the caller's.
        self.added: dict[str, Any] = {}
        fields = vars(transformers.GenerationConfig()).keys() | vars(model.generation_config).keys()
        for name in sorted(self.given.keys() - fields - _ARGUMENTS):
            if self.given.pop(name) is not None:
                raise ValueError(f"{model.call}: the option {name} is not supported")
        for name, off in _REFUSED.items():
            if self[name] not in (None, off):
                raise ValueError(f"{model.call}: {name}={self[name]!r} is not supported")
        for name, needed in _CACHE_CHOICES.items():
            if self.requested(name) not in (None, needed):
                raise ValueError(
                    f"{model.call}: {name}={self[name]!r} is not supported; cascadekv has its own cache"
                )
        chunk = self["prefill_chunk_size"]
        self.chunk_tokens = None if chunk is None else integer(model.call, "prefill_chunk_size", chunk, 1)

    def __getitem__(self, name: str) -> Any:
        """The value that `generate` will use, or None where that is transformers' default."""
        if name in self.given:
            return self.given[name]
        value = getattr(self.given.get("generation_config"), name, None)
        return getattr(self._model.generation_config, name, None) if value is None else value

    def requested(self, name: str) -> Any:
        """The caller's value, or None. What the checkpoint's own configuration says is only a default."""
        is_default = name not in self.given and self[name] == getattr(
            self._model.generation_config, name, None
        )
        return None if is_default else self[name]

    def token_ids(self, name: str) -> list[int]:
        return [] if self[name] is None else torch.as_tensor(self[name], device="cpu").flatten().tolist()

    def most_new_tokens(self, width: int) -> int:
        """How many steps may run after a prompt of `width` columns."""
        if self["max_new_tokens"] is not None:
            most = self["max_new_tokens"]
        elif self["max_length"] is not None:
            most = self["max_length"] - width
        else:
            positions = getattr(self._model.module.config, "max_position_embeddings", None)
            most = min(_DEFAULT_NEW_TOKENS, positions - width) if positions else _DEFAULT_NEW_TOKENS
        return int(most)

    def fewest_new_tokens(self, width: int) -> int:
        """How many of those are sure to run, whatever the model emits."""
        most = self.most_new_tokens(width)
        if self["stopping_criteria"] or self["stop_strings"] or self["max_time"] is not None:
            return 1
        if self.token_ids("eos_token_id"):
            most = min(most, self["min_new_tokens"] or (self["min_length"] or 0) - width)
        return max(1, int(most))

    def leaving_tokens(self) -> list[int]:
        """The tokens after which nothing looks at a row's logits again."""
        readers = ("output_scores", "output_logits", "logits_processor", "stopping_criteria")
        is_read = (self["num_beams"] or 1) > 1 or any(self[name] for name in readers)
        return [] if is_read else self.token_ids("eos_token_id")

    def for_generate(self) -> dict[str, Any]:
        """The options with the cache's choices overridden, where any source has set them."""
        needed = _CACHE_CHOICES | {"prefill_chunk_size": None}
        is_set = {name for name in needed if self[name] is not None or name in self.given}
        return self.given | self.added | {name: needed[name] for name in is_set if self[name] != needed[name]}


def real(call: str, name: str, value: Any, most: float) -> float:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{call}: {name} is {value!r}, expected a number")
    if not (math.isfinite(value) and 0 <= float(value) <= most):
        expected = "a finite number of at least 0" if most == math.inf else f"0 to {most}"
        raise ValueError(f"{call}: {name} is {value}, expected {expected}")
    return float(value)


def integer(call: str, name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{call}: {name} is {value!r}, expected an integer")
    if value < least:
        raise ValueError(f"{call}: {name} is {value}, expected at least {least}")
    return operator.index(value)


def image_inputs(model: Model, given: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a processor's output, with its token types. Without images there are none."""
    inputs = {name: given[name] for name in (*TOKEN_TYPES, *IMAGE_INPUTS) if given.get(name) is not None}
    if "pixel_values" in inputs:
        return inputs
    for name, value in inputs.items():
        if name not in TOKEN_TYPES:
            raise ValueError(f"{model.call}: {name} without pixel_values is not supported")
        _check_token_types(model, name, value)
    return {}


def _check_token_types(model: Model, name: str, types: Any) -> None:
    """Token types are left out of every forward pass, so they must be ones that change nothing."""
    if torch.as_tensor(types, device="cpu").any():
        raise ValueError(f"{model.call}: {name} other than 0 are not supported")
    if name not in model.arguments:
        return
    # To most models type 0 means plain text, but GPT-2 adds an embedding for it.
    ids = torch.arange(3, device=model.device)[None]

    def logits(**inputs: torch.Tensor) -> Any:
        return model.module(input_ids=ids + 1, position_ids=ids, use_cache=False, **inputs).logits

    if not run_model(model, "eager", lambda: torch.equal(logits(), logits(**{name: torch.zeros_like(ids)}))):
        raise model.refusal(f"{name} change its logits; leave them out")
