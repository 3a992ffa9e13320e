"""Routes a model's cache updates and attention calls to a KVCache.

The attention function is not handed the cache, so it finds it in a context variable. The cache's `update`
stores nothing: it notes the new keys and values, and the attention function stores them as it attends.
"""

import contextlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
import transformers

from .._cache import KVCache
from .._cache.cache import Sequence
from .._cache.step import Step
from ._masks import Rule, describe_mask
from ._model import Model, using_attention

_NAME = "cascadekv"
#: Arguments that reach the attention function and have no bearing on its result.
_IGNORED = {"position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep", "tokenizer"}

_active: ContextVar["Bridge"] = ContextVar("cascadekv.hf bridge")


class _Layer(transformers.CacheLayerMixin):  # type: ignore[misc]
    """Only the count of columns, padding included, that a stock layer would hold."""

    is_sliding = False
    supports_early_init = False
    columns = 0

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        self.is_initialized = True

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[Any, Any]:
        self.columns += keys.shape[-2]
        return keys, values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.columns + query_length, 0

    def get_seq_length(self) -> int:
        return self.columns

    def get_max_length(self) -> int:
        return -1


class Bridge(transformers.Cache):  # type: ignore[misc]
    """The cache that a model sees during one call. It owns the sequences that it forks."""

    def __init__(self, model: Model, store: KVCache) -> None:
        super().__init__(layers=[_Layer() for _ in range(model.layers)])
        self.model = model
        self.store = store
        self._owned: set[Sequence] = set()
        self._rows: list[Sequence] = []
        self._packed_counts: list[int] | None = None
        self._step: Step | None = None
        self._next_layer = 0
        self._pending: tuple[torch.Tensor, torch.Tensor] | None = None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            with torch.no_grad(), using_attention(self.model, _NAME):
                yield
        except AttributeError as error:
            if isinstance(error.obj, Rule):
                raise self.model.refusal("it computes with its attention mask") from error
            raise
        finally:
            _active.reset(token)
            self.free(list(self._owned))

    def fork(self, sequence: Sequence) -> Sequence:
        (child,) = self.store.fork(sequence, 1)
        self._owned.add(child)
        return child

    def free(self, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            self._owned.remove(sequence)
            self.store.free(sequence)

    def run_packed(self, sequences: list[Sequence], tokens: list[torch.Tensor]) -> None:
        """One forward pass over the new tokens of several sequences, as a single row with no padding."""
        model, counts = self.model, [len(part) for part in tokens]
        starts = map(self.store.length, sequences)
        positions = [torch.arange(start, start + count) for start, count in zip(starts, counts, strict=True)]
        self._rows, self._packed_counts = sequences, counts
        model.module(
            input_ids=torch.cat(tokens)[None].to(model.device),
            position_ids=torch.cat(positions)[None].to(model.device),
            use_cache=True,
            **{model.cache_argument: self},
            **({"logits_to_keep": 1} if "logits_to_keep" in model.parameters else {}),
        )
        self.check_pass_ended()

    def begin_decoding(self, rows: list[Sequence], columns: int) -> None:
        """From here on, each forward pass brings one token for each row."""
        self._rows, self._packed_counts, self._step = rows, None, None
        for layer in self.layers:
            layer.columns = columns

    def check_pass_ended(self) -> None:
        if self._step is None or self._next_layer != 0 or self._pending is not None:
            raise self.model.refusal(f"layer {self._next_layer} does not attend through its cache")

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return int(self.layers[layer_idx].columns)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        if self._packed_counts is not None:  # Packed sequences have no common length.
            raise self.model.refusal("it takes positions from the cache's length, not from position_ids")
        return int(self.layers[layer_idx].columns)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self._select(beam_idx.tolist())

    def crop(self, *_: Any, **__: Any) -> None:
        raise ValueError(f"{self.model.call}: assisted decoding, which crops the cache, is not supported")

    def update(self, keys: torch.Tensor, values: torch.Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        model = self.model
        if self._pending is not None or layer_idx != self._next_layer:
            raise model.refusal(
                f"layer {self._next_layer} does not attend through its cache, once and in turn"
            )
        for name, states in (("keys", keys), ("values", values)):
            if states.ndim != 4 or (states.shape[1], states.shape[3]) != (model.kv_heads, model.head_dim):
                raise model.refusal(
                    f"layer {layer_idx} has {name} of shape {list(states.shape)}, "
                    f"expected {model.kv_heads} heads of {model.head_dim}"
                )
        if layer_idx == 0:
            self._begin_step(keys.shape[0], keys.shape[2])
        self._pending = keys, values
        return self.layers[layer_idx].update(keys, values)

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, window: int | None, **options: Any
    ) -> torch.Tensor:
        """From `[batch, heads, tokens, dim]` to `[batch, tokens, heads, dim]`."""
        model, layer = self.model, self._next_layer
        if (
            self._step is None
            or self._pending is None
            or self._pending[0] is not k
            or self._pending[1] is not v
        ):
            raise model.refusal(f"layer {layer} attends to other keys and values than those that it caches")
        if (kept := model.kept_windows.get(layer)) not in (None, window):
            raise model.refusal(f"layer {layer} caches a sliding_window of {kept}, but its mask has {window}")
        if any(x.dtype != model.dtype for x in (q, k, v)):
            raise model.refusal(
                f"layer {layer} has q, k and v of {q.dtype}, {k.dtype} and {v.dtype}, "
                f"expected its own {model.dtype}; turn autocast off"
            )
        out: torch.Tensor = self._step.attend(layer, _rows(q), _rows(k), _rows(v), window, **options)
        self._pending, self._next_layer = None, (layer + 1) % model.layers
        return out.unflatten(0, (q.shape[0], q.shape[2]))  # type: ignore[no-untyped-call, no-any-return]

    def _begin_step(self, batch: int, tokens: int) -> None:
        counts = self._packed_counts
        expected = (1, sum(counts)) if counts else (batch, 1)
        if (batch, tokens) != expected or (not counts and batch % len(self._rows)):
            raise self.model.refusal(f"it caches {batch} rows of {tokens} tokens, which are not its input")
        if counts is None:
            self.model.check_length(self.layers[0].columns + 1)
            if batch > len(self._rows):  # generate has repeated each row, for samples or beams.
                self._select([row * len(self._rows) // batch for row in range(batch)])
            counts = [1] * batch
        try:
            self._step = self.store.extend(self._rows, counts)
        except MemoryError:
            if self.model.device.type != "cuda":
                raise
            torch.cuda.empty_cache()  # The pool cannot use memory that torch keeps for later.
            self._step = self.store.extend(self._rows, counts)

    def _select(self, parents: list[int]) -> None:
        old, self._rows = self._rows, [self.fork(self._rows[parent]) for parent in parents]
        self.free(old)


def _rows(states: torch.Tensor) -> torch.Tensor:
    rows = states.transpose(1, 2).flatten(0, 1)
    return rows if rows.stride(-1) == 1 else rows.contiguous()


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object = None,
    *,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    bridge = _active.get(None)
    if bridge is None:
        raise RuntimeError("cascadekv.hf is running this model in another thread; wait for that call to end")
    refusal, rule = bridge.model.refusal, attention_mask
    if not isinstance(rule, Rule) or not rule.is_supported or is_causal is False:
        raise refusal("its attention mask is neither causal nor a causal sliding window")
    # Eager attention follows the mask, and some models give their window to nothing else.
    if sliding_window is not None and sliding_window != rule.window:
        raise refusal(f"a layer has sliding_window {sliding_window}, but its mask has {rule.window}")
    if dropout:
        raise refusal("it applies attention dropout; call model.eval()")
    for name, given in others.items():
        if given is not None and given is not False and name not in _IGNORED:
            raise refusal(f"its attention takes {name}")
    sinks = None if s_aux is None else s_aux.detach()
    return bridge.attend(query, key, value, rule.window, scale=scaling, softcap=softcap, sinks=sinks), None


transformers.AttentionInterface.register(_NAME, _attention)
transformers.AttentionMaskInterface.register(_NAME, describe_mask)
