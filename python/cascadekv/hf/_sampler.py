"""`Sampler`: completions for many prompts, from a cache and CUDA graphs that last from call to call."""

import math
import os
import sys
import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from cascadekv.typing import DTypeLike

from . import _capture
from ._admission import Admission, own_pages, prompt_pages
from ._batching import Batcher, Completion, Job
from ._budget import Budget, divide
from ._compiled import Compiler
from ._distribution import Distribution
from ._fingerprint import WEIGHTS_CHANGED, Fingerprint
from ._forward import without_gradients
from ._generate import generate_with
from ._graphs import Graphs
from ._images import Images, processor_inputs
from ._layout import layout_of
from ._memory import Memory
from ._model import Model
from ._options import GREEDY, Options, integer, real
from ._runner import Runner
from ._store import Store
from ._tokens import unpadded_rows

_CALL = "Sampler.sample"


class _Kept(NamedTuple):
    runner: Runner
    memory: Memory
    budget: Budget
    fingerprint: Fingerprint


class Sampler:
    """Samples from a model's own modules and weights, and keeps the keys and values of what it has seen.

    A later prompt that continues an earlier one, or its completion, computes only its new tokens. What is
    kept is dropped when the model has changed. Calls from several threads take turns.

    Args:
        model: As for `generate`.
        max_rows: The most completions that decode at once. The others wait.
        max_cache_bytes: The size of the cache, which the first `sample` allocates. By default it is half of
            the GPU's free memory, or a quarter of the host's memory, which is touched only as it fills.
        compile: Runs the decoder layers through `torch.compile`. The first `sample` waits for that.
        kv_dtype: That of `KVCache`.
    """

    def __init__(
        self,
        model: Any,
        *,
        max_rows: int = 256,
        max_cache_bytes: int | None = None,
        compile: bool = False,
        kv_dtype: DTypeLike | None = None,
    ) -> None:
        call = "hf.Sampler"
        checked = Model(call, model)
        self._model = model
        self._max_rows = integer(call, "max_rows", max_rows, 1)
        least_bytes = sum(layout_of(checked).page_bytes(kv_dtype))
        if max_cache_bytes is not None:
            max_cache_bytes = integer(call, "max_cache_bytes", max_cache_bytes, least_bytes)
        self._max_cache_bytes = max_cache_bytes
        self._kv_dtype = kv_dtype
        self._compiler = Compiler() if compile else None
        self._lock = threading.RLock()
        #: Empty until the first call, after `release` and after a call that failed.
        self._kept: _Kept | None = None
        self._images = Images()

    def sample(
        self,
        prompts: Iterable[Any],
        n: int = 1,
        *,
        max_new_tokens: int | Iterable[int],
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        stop_token_ids: Iterable[int] | None = None,
        seed: int | None = None,
        progress: bool = False,
    ) -> list[list[Completion]]:
        """Draws `n` completions of each prompt. Of the model's generation config, only its end tokens count.

        Args:
            prompts: Token ids of any lengths, each a list or a tensor `[tokens]` or `[1, tokens]`. Or a
                tokenizer's or a processor's output for a batch, padded or not, with its images.
            max_new_tokens: One limit, or one for each prompt.
            temperature: 0 is greedy, and then the log-probabilities are those at temperature 1.
            top_k, top_p, min_p: As in transformers, and applied in this order.
            stop_token_ids: By default the model's end tokens. `[]` means none.
            seed: By default the tokens are drawn from torch's own generator.
            progress: Counts the finished completions on standard error.

        Raises:
            MemoryError: A single prompt with its `max_new_tokens` does not fit in the cache.
        """
        model = Model(_CALL, self._model)
        rows = unpadded_rows(model, "prompts", prompts)
        inputs = processor_inputs(model, "prompts", prompts)
        if stop_token_ids is None:
            stop_token_ids = model.generation_config.eos_token_id
        stops = [] if stop_token_ids is None else _as_list(stop_token_ids)
        job = Job(
            prompts=[],
            limits=_limits(model, rows, max_new_tokens),
            n=integer(_CALL, "n", n, 1),
            stop_tokens=frozenset(integer(_CALL, "an entry of stop_token_ids", stop, 0) for stop in stops),
            distribution=Distribution(
                temperature=real(_CALL, "temperature", temperature, math.inf),
                top_k=None if top_k is None else integer(_CALL, "top_k", top_k, 1),
                top_p=None if top_p is None else real(_CALL, "top_p", top_p, 1),
                min_p=None if min_p is None else real(_CALL, "min_p", min_p, 1),
                generator=None if seed is None else _generator(model.device, seed),
            ),
        )
        if not rows:
            return []
        # Tensors that were made in inference mode could not be written by a later call outside it.
        with self._lock, torch.inference_mode(False):
            self._images.by_key.clear()
            keyed = [row.numpy().astype(np.int32) for row in self._images.keyed(model, rows, inputs)]
            job, longest = job._replace(prompts=keyed), max(rows, key=len)
            return without_gradients(lambda: self._run(model, job, longest, progress))  # type: ignore[no-any-return]

    def release(self) -> None:
        """Gives back the memory of the cache and the graphs. The next `sample` takes it again."""
        with self._lock:
            self._kept, self._images = None, Images()

    def _run(self, model: Model, job: Job, tokens: torch.Tensor, progress: bool) -> list[list[Completion]]:
        kept = self._current(model, job, tokens)
        layout, budget = kept.runner.store.layout, kept.budget
        alone = prompt_pages(job.prompts) + own_pages(job.prompts, job.limits, layout.windows)
        if len(too_long := np.flatnonzero((alone > budget.pages).any(1))) > 0:
            self._kept, prompt, sizes = kept, too_long[0], np.array(layout.page_bytes(self._kv_dtype))
            raise MemoryError(
                f"{_CALL}: prompts[{prompt}] and its max_new_tokens need {alone[prompt] @ sizes} bytes, "
                f"but the cache has {budget.pages @ sizes}; raise max_cache_bytes"
            )
        # Pages are of no use without the state, the whole image or the other groups' pages that go with them.
        outgrows_window = len(layout.groups) > 1 and any(w and w <= max(job.limits) for w in layout.windows)
        may_recompute = bool(layout.states or self._images.by_key or outgrows_window)
        admission = Admission(
            job.prompts, job.limits, job.n, budget.rows, budget.pages, layout.windows, may_recompute
        )
        total = len(admission)

        def report(done: int) -> None:
            if progress:
                print(
                    f"\r{done}/{total} completions", end="\n" * (done == total), file=sys.stderr, flush=True
                )

        completions = Batcher(kept.runner, kept.memory, job, admission, report).run()
        self._kept = kept
        self._images.by_key.clear()
        return completions

    def _current(self, model: Model, job: Job, tokens: torch.Tensor) -> _Kept:
        """Takes what is kept, without whatever the model as it is now would not compute."""
        kept, self._kept, layout = self._kept, None, layout_of(model)
        if kept is not None and (kept.runner.store.device, kept.runner.store.layout) != (
            model.device,
            layout,
        ):
            kept = None
        if kept is None:
            _check_generates(model)
        current = None if kept is None else kept.budget
        total_bytes = (
            current.total_bytes if current else self._max_cache_bytes or _default_cache_bytes(model.device)
        )
        budget = divide(layout, self._kv_dtype, total_bytes, self._max_rows, job, current)
        if kept is None or budget != current:
            del kept  # Its memory goes first.
            kept = self._new(model, budget, tokens)
        elif (change := kept.fingerprint.change(model)) is not None:
            kept.memory.forget()
            kept = kept._replace(fingerprint=Fingerprint(model, tokens))
            if change != WEIGHTS_CHANGED and kept.runner.graphs is not None:
                kept.runner.graphs.drop()
        runner = kept.runner
        runner.model = model if self._compiler is None else self._compiler.compiled(model)
        if runner.graphs is not None:
            runner.graphs.refresh(runner.model)
        return kept

    def _new(self, model: Model, budget: Budget, tokens: torch.Tensor) -> _Kept:
        store = Store(model, self._kv_dtype, pages=budget.pages)
        runner = Runner(model, store, budget.rows)
        runner.images = self._images
        if recorder := _capture.recorder_for(model.device):
            runner.graphs = Graphs(recorder, store, budget.rows)
        return _Kept(runner, Memory(store, budget.checkpoints), budget, Fingerprint(model, tokens))


def _check_generates(model: Model) -> None:
    """Refuses a model whose own `generate` does more than feed each token back at the next position."""
    ids = torch.zeros(1, 1, dtype=torch.long, device=model.device)
    options = Options(model, {**GREEDY, "max_new_tokens": 2})
    generate_with(Runner(model, Store(model)), ids, torch.ones_like(ids), options)


def _default_cache_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4
    return _capture.free_bytes(device) // 2


def _limits(model: Model, prompts: list[torch.Tensor], max_new_tokens: Any) -> list[int]:
    limits = [integer(_CALL, "max_new_tokens", limit, 1) for limit in _as_list(max_new_tokens, len(prompts))]
    if len(limits) != len(prompts):
        raise ValueError(
            f"{_CALL}: max_new_tokens has {len(limits)} entries, expected {len(prompts)} like prompts"
        )
    # Positions that are learned end with their table.
    positions = None if model.ropes else getattr(model.config, "max_position_embeddings", None)
    for index, (prompt, limit) in enumerate(zip(prompts, limits, strict=True)):
        if len(prompt) == 0:
            raise ValueError(f"{_CALL}: prompts[{index}] is empty, expected at least one token")
        model.check_length(length := len(prompt) + limit - 1)
        if positions and length > positions:
            raise ValueError(
                f"{_CALL}: prompts[{index}] and its max_new_tokens need {length} positions, "
                f"but max_position_embeddings is {positions}"
            )
    return limits


def _as_list(values: Any, repeats: int = 1) -> list[Any]:
    """From an iterable, an array or a single value."""
    values = values.tolist() if hasattr(values, "tolist") else values
    return list(values) if isinstance(values, Iterable) else [values] * repeats


def _generator(device: torch.device, seed: Any) -> torch.Generator:
    return torch.Generator(device).manual_seed(integer(_CALL, "seed", seed, 0) % 2**64)
