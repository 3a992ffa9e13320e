"""Options and batches that the cells leave out. No peer runs them, so each has a plain twin or its floor."""

from typing import Any, NamedTuple

import cascadekv
import numpy as np
import torch

from ..cell import Cell
from ..contest import Contest, Entry, relative_error
from ..results import OURS, Row
from ..settings import Settings
from ..workloads import Workload


class Form(NamedTuple):
    workload: Workload
    """With one query for each request, whatever `q_lens` says."""
    q_lens: tuple[int, ...] = (1,)
    """Of the last requests. The first of them also stands for all before."""
    window: int | None = None
    softcap: float | None = None
    has_sinks: bool = False
    has_mask: bool = False


_LLAMA = Workload.regular((32, 8, 128), [(1, 8192), (64, 256)])
_GPT_OSS = Workload.regular((64, 8, 64), [(1, 8192), (64, 256)])

FORMS = {
    "plain": Form(_LLAMA),
    "soft-cap": Form(_LLAMA, softcap=50),
    "causal-of-8": Form(_LLAMA, (8,)),
    "tree-mask-of-8": Form(_LLAMA, (8,), has_mask=True),
    "chunks-and-decodes": Form(Workload.regular((32, 8, 128), [(4, 2048), (128, 1024)]), (1, 900, 1000)),
    "gpt-oss-full": Form(_GPT_OSS, has_sinks=True),
    "gpt-oss-window": Form(_GPT_OSS, window=128, has_sinks=True),
}


def measure(name: str, form: Form, settings: Settings) -> Row:
    workload, dtype = form.workload, settings.dtypes[0]
    cell = Cell(workload, dtype, settings.device)
    q_lens = np.pad(form.q_lens, (workload.requests - len(form.q_lens), 0), "edge")
    q = cell.q.new_empty(int(q_lens.sum()), *cell.q.shape[1:]).normal_()
    options: dict[str, Any] = {"softcap": form.softcap}
    if form.has_sinks:
        options["sinks"] = torch.zeros(workload.q_heads, device=q.device)
    if form.has_mask:
        options["mask"] = torch.rand(len(q), int(q_lens.max()), device=q.device) < 0.5

    def ours() -> Entry:
        plan = cell.plan(q_lens=q_lens, causal=True, window=form.window)
        out, pools = torch.empty_like(q), [cell.pages(layer) for layer in range(cell.layers)]
        return Entry(lambda layer: plan.run(q, *pools[layer], out=out, **options))

    def error_of(out: torch.Tensor) -> float:
        """Of the last row."""
        flat, last = cell.tables.flat, workload.requests - 1
        pages = torch.from_numpy(flat.pages(last)).to(q.device, torch.int64)
        k, v = (pool[pages].flatten(0, 1)[: flat.lengths[last]].float().cpu() for pool in cell.pages(0))
        own: Any = {key: one.cpu() if torch.is_tensor(one) else one for key, one in options.items()}
        if form.has_mask:
            own["mask"] = own["mask"][-1:]
        expected = cascadekv.reference.attention(q[-1:].float().cpu(), k, v, window=form.window, **own)
        return relative_error(out[-1:].cpu(), torch.from_numpy(expected))

    row = Row(name, dtype, str(workload), "options", _floor_us(form, q_lens, settings, q.element_size()))
    contest = Contest(row, cell.device, cell.layers)
    contest.enter(OURS, ours, error_of)
    return contest.finish()


def _floor_us(form: Form, q_lens: np.ndarray, settings: Settings, itemsize: int) -> float | None:
    """For requests of one length. A window's is too small to matter."""
    if form.window is not None:
        return None
    workload = form.workload
    per_query = workload.q_heads * (workload.dim + workload.v_dim)
    pairs = int((q_lens * (workload.flat_tokens // workload.requests) - q_lens * (q_lens - 1) // 2).sum())
    further_bytes = itemsize * per_query * int(q_lens.sum() - workload.requests)
    return settings.ceilings.floor_us(workload.unique_bytes(itemsize) + further_bytes, 2 * per_query * pairs)
