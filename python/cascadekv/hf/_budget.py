"""Divides a sampler's memory between recurrent states and each group's pages."""

from typing import NamedTuple

import numpy as np

from cascadekv.typing import DTypeLike

from ._admission import own_pages, prompt_pages
from ._batching import Job
from ._layout import Layout

#: Another division costs all that is kept, so it must let this many times the rows run.
_WORTH_DIVIDING_AGAIN = 1.25
_MAX_CHECKPOINTS = 512
_MAX_PAGES = 2**31 - 1


class Budget(NamedTuple):
    total_bytes: int
    rows: int
    """That may decode at once."""
    checkpoints: int
    """Recurrent states that are kept for later rows."""
    pages: list[int]
    """For each group."""


def divide(
    layout: Layout,
    kv_dtype: DTypeLike | None,
    total_bytes: int,
    max_rows: int,
    job: Job,
    current: Budget | None,
) -> Budget:
    """`current`, unless the job does far better with another: long rows need few windowed pages."""
    rows, checkpoints = max_rows, 0
    if state_bytes := layout.state_bytes():
        states = total_bytes // 2 // state_bytes
        rows = min(max_rows, max(1, states * 3 // 4))
        checkpoints = max(0, min(_MAX_CHECKPOINTS, states - rows))
    room = total_bytes - (rows + checkpoints) * state_bytes

    def in_proportion(weights: np.ndarray) -> Budget:
        pages = weights * room // (weights @ layout.page_bytes(kv_dtype))
        return Budget(total_bytes, rows, checkpoints, np.clip(pages, 1, _MAX_PAGES).astype(int).tolist())

    common, own = prompt_pages(job.prompts), own_pages(job.prompts, job.limits, layout.windows)
    alone, per_row = (common + own).max(0), (common / job.n + own).mean(0)

    def running_rows(budget: Budget) -> float:
        fitting = min(rows, len(job.prompts) * job.n, (budget.pages / per_row).min())
        return 0 if (alone > budget.pages).any() else max(1, float(fitting))

    equal = in_proportion(np.ones(len(layout.groups)))
    best = max(equal, in_proportion(per_row), in_proportion(alone.astype(float)), key=running_rows)
    current = current or equal
    return best if running_rows(best) > _WORTH_DIVIDING_AGAIN * running_rows(current) else current
