"""Results as Markdown."""

import statistics
from collections.abc import Callable, Sequence

from .results import ALWAYS, FLASH_ATTENTION, FLASHINFER, OFF, OURS, TORCH, WRAPPER, Results, Row

_TITLES = {
    "cells": "Attention",
    "shapes": "Other shapes",
    "latent": "Latent attention",
    "forms": "Options",
    "ragged": "Ragged prefill",
    "merge": "Merge",
    "host": "Host time",
    "policy": "Sharing policy",
    "random": "Random forests",
}
_FURTHER_DTYPES = ("float16", "bfloat16", "float32")
_Ratio = Callable[[Row], float | None]


def _against(*contenders: str) -> _Ratio:
    return lambda row: row.speedup(*contenders)


def _against_best_peer(row: Row) -> float | None:
    return None if row.best(*FLASH_ATTENTION) is None else row.speedup(*FLASHINFER, *FLASH_ATTENTION)


_RATIOS: dict[str, _Ratio] = {
    "vs best FI": _against(*FLASHINFER),
    "vs best peer": _against_best_peer,
    "vs FI cascade": _against(WRAPPER),
    "vs torch": _against(TORCH),
    "vs best policy": _against(OFF, ALWAYS),
    "of floor": Row.floor_share,
}


def _dtype_ratio(dtype: str) -> _Ratio:
    return lambda row: None if (ratio := row.speedup(dtype)) is None else 1 / ratio


_SUMMARY_RATIOS = _RATIOS | {f"{dtype} vs ours": _dtype_ratio(dtype) for dtype in _FURTHER_DTYPES}


def markdown(results: Results) -> str:
    ceilings = results.ceilings
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    narrow = "".join(f", {rate / 1e9:,.0f} in {name}" for name, rate in ceilings.narrow_flops_per_s.items())
    blocks = [
        f"# {results.hardware}",
        f"`{results.command}` with {versions}. Reads reach {ceilings.read_bytes_per_s / 1e9:,.0f} GB/s and "
        f"matrix products {ceilings.flops_per_s / 1e9:,.0f} GFLOP/s{narrow}; the floor is the slower of the "
        "two. A ratio is the other's time over ours, so higher is better. FI is FlashInfer, and FA is "
        "FlashAttention 3, or for latent attention FlashMLA.",
    ]
    for part, rows in results.parts.items():
        in_ms = results.device == "cpu" and part != "host"
        unit = ("milliseconds" if in_ms else "microseconds") + (
            " per call" if part == "host" else " per layer"
        )
        blocks += [f"## {_TITLES[part]}, {unit}", _times(rows, 1e-3 if in_ms else 1, part == "random")]
        blocks += [_summary(rows), _remarks(rows)]
    return "\n\n".join(block for block in blocks if block) + "\n"


def _times(rows: Sequence[Row], scale: float, with_shapes: bool) -> str:
    def time(row: Row, name: str) -> str:
        return "failed" if name in row.failures else _time(row.times_us.get(name), scale)

    fullest_first = sorted(rows, key=lambda row: -len(row.times_us) - len(row.failures))
    contenders = dict.fromkeys(name for row in fullest_first for name in (*row.times_us, *row.failures))
    has_dtypes = len({row.dtype for row in rows}) > 1
    columns = {
        "cell": [row.name for row in rows],
        "shape": [row.shape if with_shapes else "" for row in rows],
        "dtype": [row.dtype if has_dtypes else "" for row in rows],
        "floor": [_time(row.floor_us, scale) for row in rows],
    }
    for name in contenders:
        title = f"ours {rows[0].dtype}" if name == OURS and not has_dtypes else name
        columns[title] = [time(row, name) for row in rows]
    for title, ratio in _RATIOS.items():
        columns[title] = ["" if (value := ratio(row)) is None else f"{value:.2f}" for row in rows]
    return _table(columns)


def _summary(rows: Sequence[Row]) -> str:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(f"{row.kind}, {row.dtype}", []).append(row)
    lines = [
        f"- {label}: " + "; ".join(spreads)
        for label, members in groups.items()
        if (
            spreads := [
                f"{title} {text}"
                for title, ratio in _SUMMARY_RATIOS.items()
                if (text := _spread(members, ratio))
            ]
        )
    ]
    return "\n".join(["Geometric means:", "", *lines]) if lines else ""


def _spread(rows: Sequence[Row], ratio: _Ratio) -> str:
    values = {row.name: value for row in rows if (value := ratio(row)) is not None}
    if not values:
        return ""
    mean = f"**{statistics.geometric_mean(values.values()):.2f}**"
    worst = min(values, key=values.__getitem__)
    coverage = "" if len(values) == len(rows) else f" over {len(values)} of {len(rows)}"
    return mean + coverage + (f" (worst {values[worst]:.2f}, {worst})" if len(values) > 1 else "")


def _remarks(rows: Sequence[Row]) -> str:
    """Failures, each reason once, and whether host calls waited."""
    failed: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        for name, why in row.failures.items():
            failed.setdefault((name, why), []).append(row.name)
    lines = [f"- {name} failed on {', '.join(cells)}: {why}" for (name, why), cells in failed.items()]
    lines += [
        f"- {row.name}: {call} {note}"
        for row in rows
        if row.kind == "host"
        for call, note in row.notes.items()
    ]
    return "\n".join(["Notes:", "", *lines]) if lines else ""


def _time(microseconds: float | None, scale: float) -> str:
    if microseconds is None:
        return ""
    value = microseconds * scale
    return f"{value:.{0 if value >= 100 else 1 if value >= 1 else 3}f}"


def _table(columns: dict[str, list[str]]) -> str:
    """Columns with nothing in them are left out."""
    kept = {title: cells for title, cells in columns.items() if any(cells)}
    header, *body = (f"| {' | '.join(line)} |" for line in (kept, *zip(*kept.values(), strict=True)))
    return "\n".join([header, "|" + "---|" * len(kept), *body])
