"""One attention workload: ours under each sharing policy, beside the peers."""

from functools import partial

from ..cell import Cell
from ..contest import Contest, Entry
from ..peers import flash_attention, flashinfer, sdpa
from ..results import ALWAYS, ASSEMBLED, FLASH_ASSEMBLED, FLASH_FLAT, FLAT, OFF, OURS, TORCH, WRAPPER, Row
from ..settings import Settings, may_use_hopper
from ..workloads import Workload


def measure(name: str, workload: Workload, settings: Settings) -> Row:
    dtype, *further_dtypes = settings.dtypes
    cell = Cell(workload, dtype, settings.device)
    floor = settings.ceilings.floor_us(cell.bytes, workload.flops)
    contest = Contest(Row(name, dtype, str(workload), workload.kind, floor), cell.device, cell.layers)

    contest.enter(OURS, partial(_ours, cell, "auto"), cell.error)
    for other in further_dtypes:
        twin = Cell(workload, other, cell.device, cell.layers)
        contest.enter(other, partial(_ours, twin, "auto"), twin.error, other)
    if workload.is_shared:
        for share in (OFF, ALWAYS):
            contest.enter(share, partial(_ours, cell, share), cell.error)

    if settings.uses_flashinfer(workload.dim) and flashinfer.accepts(workload):
        contest.enter(FLAT, partial(flashinfer.flat, cell), cell.error)
        if workload.is_shared and not workload.is_latent and may_use_hopper():  # It picks its own kernels.
            contest.enter(WRAPPER, partial(flashinfer.cascade_wrapper, cell), cell.error)
        if workload.is_shared:
            contest.enter(ASSEMBLED, partial(flashinfer.assembled_cascade, cell), cell.error)
    if settings.uses_flash_attention() and flash_attention.accepts(workload):
        contest.enter(FLASH_FLAT, partial(flash_attention.flat, cell), cell.error)
        if workload.is_shared:
            contest.enter(FLASH_ASSEMBLED, partial(flash_attention.assembled_cascade, cell), cell.error)
    if settings.peers and sdpa.accepts(workload, cell.device) and may_use_hopper():
        contest.enter(TORCH, partial(sdpa.attention, cell), cell.error)
    return contest.finish()


def _ours(cell: Cell, share: str) -> Entry:
    plan = cell.plan(share=share)
    found = plan.describe()
    note = (
        f"{found.work_items} work items, {found.partial_states} partial states, {found.bytes_read} bytes read"
    )
    return Entry(cell.runner(plan), note)
