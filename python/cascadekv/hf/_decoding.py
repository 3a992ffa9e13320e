"""Runs transformers' own `generate`, with each of its forward passes handed to a `Runner`.

`generate` keeps the sampling, the beams and the stopping rules. It runs on a stand-in for the model, so it
neither changes the user's model nor calls it.
"""

from collections.abc import Callable
from typing import Any

import torch
import transformers

from . import _capture
from ._forward import without_gradients
from ._graphs import GraphsOfOneCall
from ._internals import redirect_calls
from ._layout import PAGE_SIZE
from ._model import Model
from ._options import Options
from ._runner import Runner
from ._store import Row

#: Inputs of a forward pass that the runner supplies itself, or has no use for.
_REPLACED_INPUTS = {
    "attention_mask",
    "cache_position",
    "logits_to_keep",
    "return_dict",
    "tokenizer",
    "use_cache",
}
#: Fewer steps than this would not repay a capture.
_FEWEST_STEPS_TO_CAPTURE = 8
#: A captured call grows the pool by this many tokens a row at a time.
_TOKENS_AHEAD = 256


def decode(
    runner: Runner,
    prefill: Callable[[], list[Row]],
    input_ids: torch.Tensor,
    mask: torch.Tensor,
    options: Options,
) -> Any:
    """What `model.generate` returns, without a cache.

    Args:
        prefill: Returns each row, with all its tokens but the last. It is called once
            `generate` has accepted its options.
        input_ids, mask: `[rows, width]`, padded on the left.
    """
    model, width = runner.model, input_ids.shape[1]
    check_lengths(model, width, width + options.fewest_new_tokens(width) - 1)
    batch, stand_in = _Batch(runner, prefill, width, options), model.stand_in()
    redirect_calls(stand_in, batch.forward)
    mask = mask.to(input_ids.device, torch.long)
    inputs = {"input_ids": input_ids, "attention_mask": mask, model.cache_argument: batch}
    try:
        result = without_gradients(lambda: stand_in.generate(**inputs, **options.for_generate()))
    finally:
        batch.free()
    if batch.columns == 0:
        raise model.refusal("its generate does not call its forward")
    if isinstance(result, torch.Tensor):
        return result
    return type(result)(**{name: value for name, value in result.items() if value is not batch})


class _Columns(transformers.Cache):  # type: ignore[misc]
    """A cache that only counts the columns, padding included, that a stock cache would hold."""

    def __init__(self, model: Model, columns: int = 0) -> None:
        super().__init__(layers=[transformers.DynamicLayer() for _ in range(model.layers)])
        self.model = model
        self.columns = columns

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.columns

    def update(self, *_: Any, **__: Any) -> Any:
        raise self.model.refusal("its generate runs its layers without calling its forward")

    def crop(self, *_: Any, **__: Any) -> None:
        raise ValueError(f"{self.model.call}: assisted decoding, which crops the cache, is not supported")


class _Batch(_Columns):
    """The cache that `generate` sees, with those of its rows that have not ended."""

    def __init__(
        self, runner: Runner, prefill: Callable[[], list[Row]], width: int, options: Options
    ) -> None:
        super().__init__(runner.model)
        self._runner = runner
        self._prefill = prefill
        self._width = width
        self._steps = options.most_new_tokens(width)
        self._leaving_tokens = set(options.leaving_tokens())
        self._graphs: GraphsOfOneCall | None = None
        self._was_reordered = False
        self._rows: list[Row] = []
        #: Where those rows are in `generate`'s batch.
        self._places: list[int] = []

    def forward(self, *, input_ids: torch.Tensor, position_ids: Any = None, **others: Any) -> Any:
        """Takes the whole prompt at first, and then one token for each row."""
        model, is_prompt = self.model, self.columns == 0
        columns = self.columns + input_ids.shape[1]
        cache = others.pop(model.cache_argument, None)
        if cache is not self and not is_prompt:
            model.check_length(self.columns + 1)
            raise _drops_cache(model, self.columns)
        if columns != (self._width if is_prompt else self.columns + 1):
            raise model.refusal("its generate adds tokens of its own to the input")
        if extra := {name for name, value in others.items() if not _is_empty(value)} - _REPLACED_INPUTS:
            raise model.refusal(f"its generate passes {min(extra)} to its forward")
        model.check_length(columns)
        if is_prompt:
            self._rows = self._prefill()
            # `generate` repeats each row for its samples or beams.
            copies = len(input_ids) // len(self._rows)
            self._rows = [fork for row in self._rows for fork in self._runner.store.fork(row, copies)]
            self._places = list(range(len(self._rows)))
            self._use_graphs()
        tokens = input_ids[:, -1].tolist() if self._leaving_tokens and not is_prompt else []
        if not (self._graphs and self._graphs.rows_ahead):  # Otherwise they leave a step later.
            self._drop_ended_rows(tokens)
        positions = None if position_ids is None else position_ids[..., -1].cpu()
        output = self._decode(input_ids[:, -1:])
        # The rest runs while the device works.
        self._check_positions(positions)
        self._drop_ended_rows(tokens)
        if self._graphs and not self._was_reordered and columns + 1 < self._width + self._steps:
            self._graphs.load_ahead(model, self._rows)
        self.columns = columns
        output[model.cache_argument] = self
        return output

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        if self._graphs:
            self._graphs.take_back()
        self._was_reordered = True
        self._rows = [self._runner.fork(self._rows[parent]) for parent in beam_idx.tolist()]

    def free(self) -> None:
        """Dropped sequences would free their pages too, but only `free` lets the pool shrink."""
        if self._graphs:
            self._graphs.drop()
        self._graphs = self._runner.graphs = None
        # Forks hold the pages meanwhile, so that the pool shrinks once, and all the way.
        store, forks = self._runner.store, list(map(self._runner.fork, self._rows))
        while self._rows:
            store.free(self._rows.pop())
        del forks[1:]
        if forks:
            store.free(forks[0])

    def _use_graphs(self) -> None:
        runner, recorder = self._runner, _capture.recorder_for(self.model.device)
        if recorder is not None and self._steps >= _FEWEST_STEPS_TO_CAPTURE:
            pages = min(self._steps, _TOKENS_AHEAD) // PAGE_SIZE + 3  # Two partly filled, and one to spare.
            # A quarter of the free memory leaves room for activations. A document would go on holding it.
            spare = 0 if runner.outlives_call else _capture.free_bytes(self.model.device) // 4
            self._graphs = runner.graphs = GraphsOfOneCall(
                recorder,
                runner.store,
                len(self._rows),
                pages_ahead=pages,
                spare_pages=spare // sum(runner.store.layout.page_bytes(None)),
            )

    def _drop_ended_rows(self, tokens: list[int]) -> None:
        kept = [
            i for i, place in enumerate(self._places) if tokens and tokens[place] not in self._leaving_tokens
        ]
        if kept:  # `generate` may run a step before it learns that all have ended.
            self._rows, self._places = [self._rows[i] for i in kept], [self._places[i] for i in kept]

    def _decode(self, input_ids: torch.Tensor) -> Any:
        if len(self._rows) == len(input_ids):
            return self._runner.decode(self._rows, input_ids)
        places = torch.tensor(self._places, device=self.model.device)
        output = self._runner.decode(self._rows, input_ids.to(places.device)[places])
        # `generate` draws a token for a row that has ended, and then pads over it.
        logits = output.logits.new_zeros(len(input_ids), *output.logits.shape[1:])
        return type(output)(logits=logits.index_copy_(0, places, output.logits))

    def _check_positions(self, positions: torch.Tensor | None) -> None:
        """The runner has numbered each row's tokens from 0, which must be what the model expects."""
        if positions is None:
            # Such a model counts padding too. That shifts a whole row, which rotary embeddings do not see.
            if not self.model.ropes:
                raise self.model.refusal("its generate discards position_ids, so its positions count padding")
            return
        if positions.shape[-1] > 1:  # Otherwise one position stands for all rows.
            positions = positions[..., self._places]
        if not (positions + 1 == self._runner.lengths(self._rows)).all():
            raise self.model.refusal("its generate does not number each row's tokens from 0")


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, dict) and all(map(_is_empty, value.values())))


def check_lengths(model: Model, first: int, last: int) -> None:
    """Refuses, before any work, what decoding from `first` columns to `last` would run into."""
    model.check_length(last)
    limit = getattr(model.config, "original_max_position_embeddings", None)
    if limit is not None and first <= limit < last:
        cache, ids = _Columns(model, limit), torch.zeros(1, limit + 1, dtype=torch.long, device=model.device)
        inputs = model.stand_in().prepare_inputs_for_generation(ids, **{model.cache_argument: cache})
        if inputs.get(model.cache_argument) is not cache:
            raise _drops_cache(model, limit)


def _drops_cache(model: Model, columns: int) -> ValueError:
    is_at_limit = columns == getattr(model.config, "original_max_position_embeddings", None)
    name = " (original_max_position_embeddings)" if is_at_limit else ""
    return model.refusal(f"it discards its cache when a row grows past {columns} tokens{name}")
