"""The loop of one `Sampler.sample`: rows join, decode and leave (continuous batching).

A step takes its input from the step before on the device, and is launched before the host reads that one's
tokens. So the host plans while the device computes, and a row that stops runs one step more than it needs.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ._admission import Admission
from ._distribution import Distribution
from ._memory import Memory
from ._prefill import prefill_unremembered
from ._runner import Runner
from ._store import Row
from ._transfers import Download, upload


class Completion(NamedTuple):
    """What `Sampler.sample` drew after one prompt."""

    tokens: list[int]
    """The new tokens, with the one that stopped them."""
    logprobs: list[float]
    """Of each token, after the temperature and before `top_k`, `top_p` and `min_p`."""
    finish_reason: Literal["stop", "length"]


class Job(NamedTuple):
    prompts: list[NDArray[np.int32]]
    """With the key of each image in place of its tokens."""
    limits: list[int]
    """The most new tokens, for each prompt."""
    n: int
    stop_tokens: frozenset[int]
    distribution: Distribution


@dataclass(slots=True)
class _Row:
    prompt: int
    sample: int
    stored: Row
    steps_left: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    is_finished: bool = False


class _Launched(NamedTuple):
    rows: list[_Row]
    tokens: torch.Tensor
    """`[rows, 1]`, on the device."""
    results: Download


class Batcher:
    def __init__(
        self, runner: Runner, memory: Memory, job: Job, admission: Admission, report: Callable[[int], None]
    ) -> None:
        self._runner = runner
        self._memory = memory
        self._job = job
        self._admission = admission
        self._report = report
        #: All but the last token of each prompt that has rows yet to start.
        self._prefilled: dict[int, Row] = {}
        self._completions: dict[tuple[int, int], Completion] = {}

    def run(self) -> list[list[Completion]]:
        previous = None
        while previous is not None or self._admission:
            launched = self._launch(previous)
            if previous is not None:
                self._collect(previous)
            previous = launched
        prompts, samples = range(len(self._job.prompts)), range(self._job.n)
        return [[self._completions[prompt, sample] for sample in samples] for prompt in prompts]

    def _launch(self, previous: _Launched | None) -> _Launched | None:
        device = self._runner.model.device
        rows, inputs = [], []
        if previous is not None:
            staying = [place for place, row in enumerate(previous.rows) if row.steps_left > 0]
            rows = [previous.rows[place] for place in staying]
            if len(rows) == len(previous.rows):
                inputs.append(previous.tokens)
            elif rows:
                inputs.append(previous.tokens.index_select(0, upload(np.array(staying), device)))
        if joining := self._start(self._admission.admit(len(rows))):
            rows += joining
            last_tokens = np.array([self._job.prompts[row.prompt][-1:] for row in joining], np.int64)
            inputs.append(upload(last_tokens, device))
        if not rows:
            return None
        output = self._runner.decode([row.stored for row in rows], torch.cat(inputs))
        tokens, logprobs = self._job.distribution.draw(output.logits[:, -1])
        for row in rows:
            row.steps_left -= 1
            if row.steps_left == 0:  # The next step takes its place before `_finish` keeps its state.
                self._runner.own_state(row.stored)
        return _Launched(rows, tokens, Download(tokens[:, 0], logprobs[:, 0]))

    def _start(self, admitted: list[tuple[int, int]]) -> list[_Row]:
        if new := [prompt for prompt, sample in admitted if sample == 0]:
            heads = [self._job.prompts[prompt][:-1].astype(np.int64) for prompt in new]
            self._prefilled.update(
                zip(new, prefill_unremembered(self._runner, self._memory, heads), strict=True)
            )
        rows = []
        for prompt, sample in admitted:
            is_last = sample == self._job.n - 1
            stored = self._prefilled.pop(prompt) if is_last else self._runner.fork(self._prefilled[prompt])
            rows.append(_Row(prompt, sample, stored, self._job.limits[prompt]))
        return rows

    def _collect(self, step: _Launched) -> None:
        for row, token, logprob in zip(step.rows, *step.results.lists(), strict=True):
            if row.is_finished:
                continue
            if math.isnan(logprob):
                raise RuntimeError(
                    f"{self._runner.model.call}: the logits after prompts[{row.prompt}] hold NaN or infinity"
                )
            row.tokens.append(token)
            row.logprobs.append(logprob)
            if token in self._job.stop_tokens:
                self._finish(row, "stop")
            elif len(row.tokens) == self._job.limits[row.prompt]:
                self._finish(row, "length")

    def _finish(self, row: _Row, reason: Literal["stop", "length"]) -> None:
        store = self._runner.store
        tokens = np.concatenate([self._job.prompts[row.prompt], np.array(row.tokens, np.int32)])
        store.remember(row.stored, tokens[:-1])
        if store.layout.states:
            self._runner.own_state(row.stored)
            self._memory.checkpoint(row.stored, tokens[: store.length(row.stored)])
        store.free(row.stored)
        row.is_finished, row.steps_left = True, 0
        self._admission.finish(row.prompt)
        self._completions[row.prompt, row.sample] = Completion(row.tokens, row.logprobs, reason)
        self._report(len(self._completions))
