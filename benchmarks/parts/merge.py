"""The n-way merge of attention states."""

import math
from functools import partial

import cascadekv
import torch

from ..contest import Contest, Entry, layer_count, relative_error
from ..peers import flashinfer
from ..results import FLASHINFER_MERGE, OURS, Row
from ..settings import Settings
from ..workloads import MergeShape


def measure(name: str, shape: MergeShape, settings: Settings) -> Row:
    dtype, device = settings.dtypes[0], settings.device
    element: torch.dtype = getattr(torch, dtype)
    moved = shape.rows * (shape.sets + 1) * shape.heads * (shape.dim * element.itemsize + 4)
    layers = layer_count(moved, device)
    normal = partial(torch.randn, device=device, generator=torch.Generator(device).manual_seed(0))
    values = [normal(tuple(shape), dtype=element) for _ in range(layers)]
    lse = [normal(shape[:3]) for _ in range(layers)]

    sampled = [0, shape.rows // 2, shape.rows - 1]
    weights = (lse[0][sampled].double() * math.log(2)).softmax(1)
    expected = (weights[..., None] * values[0][sampled].double()).sum(1)

    def error_of(out: torch.Tensor) -> float:
        return relative_error(out[sampled], expected) if out.isfinite().all() else math.inf

    state = cascadekv.State(
        torch.full((shape.rows, shape.heads, shape.dim), math.nan, dtype=element, device=device),
        torch.empty((shape.rows, shape.heads), device=device),
    )
    ours = Entry(lambda layer: cascadekv.merge_states(values[layer], lse[layer], lse_base="2", out=state).out)

    row = Row(name, dtype, "x".join(map(str, shape)), "merge", settings.ceilings.floor_us(moved))
    contest = Contest(row, device, layers)
    contest.enter(OURS, lambda: ours, error_of)
    if settings.uses_flashinfer(shape.dim):
        contest.enter(FLASHINFER_MERGE, partial(flashinfer.merge_states, values, lse), error_of)
    return contest.finish()
