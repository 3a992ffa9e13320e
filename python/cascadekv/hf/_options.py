"""The options of `model.generate`: which pass through, and which are refused."""

from typing import Any

import transformers

from .._cache.checks import integer
from ._model import Model

#: Arguments of `generate` that are not fields of a GenerationConfig.
_ARGUMENTS = {
    "generation_config",
    "logits_processor",
    "prefix_allowed_tokens_fn",
    "stopping_criteria",
    "streamer",
    "tokenizer",
}
#: Fields that need another cache or decoding loop, with the values that turn them off beside None.
_REFUSED: dict[str, tuple[object, ...]] = {
    "assistant_early_exit": (),
    "constraints": (),
    "dola_layers": (),
    "force_words_ids": (),
    "guidance_scale": (1,),
    "num_beam_groups": (1,),
    "output_attentions": (False,),
    "output_hidden_states": (False,),
    "penalty_alpha": (0,),
    "prompt_lookup_num_tokens": (),
    "token_healing": (False,),
    "use_mtp": (False,),
}
#: Fields that choose a cache or fill it, and what `generate` must see in them.
_REPLACED = {"use_cache": True, "cache_implementation": None, "prefill_chunk_size": None}


class Options:
    def __init__(self, model: Model, given: dict[str, Any]) -> None:
        self.given = dict(given)
        self._configs = (given.get("generation_config"), model.module.generation_config)
        fields = vars(transformers.GenerationConfig()).keys() | vars(model.module.generation_config).keys()
        for name, value in given.items():
            if value is not None and name not in _ARGUMENTS and name not in fields:
                raise ValueError(f"{model.call}: the option {name} is not supported")
        for name, harmless in _REFUSED.items():
            if self[name] is not None and self[name] not in harmless:
                raise ValueError(f"{model.call}: {name}={self[name]!r} is not supported")
        # A checkpoint's own choice of cache is only a default, but the caller's is a request.
        for name in ("use_cache", "cache_implementation"):
            if given.get(name) not in (None, _REPLACED[name]):
                raise ValueError(
                    f"{model.call}: {name}={given[name]!r} is not supported; it has its own cache"
                )
        chunk = self["prefill_chunk_size"]
        self.chunk_tokens = None if chunk is None else integer(model.call, "prefill_chunk_size", chunk, 1)

    def __getitem__(self, name: str) -> Any:
        """The value that `generate` will use, or None where that is transformers' default."""
        if name in self.given:
            return self.given[name]
        values = (getattr(config, name, None) for config in self._configs)
        return next((value for value in values if value is not None), None)

    def token_ids(self, name: str) -> list[int]:
        ids = self[name]
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)

    def for_generate(self) -> dict[str, Any]:
        unset = {name for name in _REPLACED if self[name] is None and name not in self.given}
        return self.given | {
            name: value for name, value in _REPLACED.items() if name not in unset and self[name] != value
        }
