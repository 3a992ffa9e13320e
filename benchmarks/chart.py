"""Draws a run's cells as an SVG: each contender's share of the hardware floor."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from .results import FLASH_ATTENTION, FLASHINFER, OURS, TORCH, WRAPPER, Results

# (label, the contenders whose best time it shows, colour)
_SERIES = (
    ("cascadekv", (OURS,), "#0072b2"),
    ("FlashInfer at its best", FLASHINFER, "#e69f00"),
    ("FlashInfer's cascade wrapper", (WRAPPER,), "#f3d9a0"),
    ("FlashAttention 3 at its best", FLASH_ATTENTION, "#009e73"),
    ("torch, unpaged", (TORCH,), "#999999"),
)
_GROUP_HEIGHT = 0.8


def draw(results: Results, part: str = "cells") -> Figure:
    rows = [row for row in results.parts.get(part, []) if row.floor_us is not None and row.times_us]
    if not rows:
        raise ValueError(f"the results hold no timed {part!r} workloads")
    bars = [[series for series in _SERIES if row.best(*series[1]) is not None] for row in rows]
    thickness = _GROUP_HEIGHT / max(1, *map(len, bars))
    figure = Figure(figsize=(8, 1.4 + 0.48 * len(rows)), layout="constrained")
    axes = figure.subplots()
    scale, unit = (1e-3, "ms") if results.device == "cpu" else (1, "µs")

    legend: dict[str, Artist] = {}
    for place, (row, present) in enumerate(zip(rows, bars, strict=True)):
        for index, (label, contenders, colour) in enumerate(present):
            time = row.best(*contenders)
            assert time is not None
            assert row.floor_us is not None
            centre = place + (index - (len(present) - 1) / 2) * thickness
            bar = axes.barh(centre, row.floor_us / time, thickness, color=colour)
            legend[label] = bar.patches[0]
            axes.bar_label(bar, [f"{time * scale:,.1f} {unit}"], padding=2, fontsize=7)

    has_dtypes = len({row.dtype for row in rows}) > 1
    axes.set_yticks(
        range(len(rows)), [f"{row.name}, {row.dtype}" if has_dtypes else row.name for row in rows]
    )
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.set_xlim(0, max(1.1, axes.get_xlim()[1] * 1.05))
    axes.axvline(1, color="black", linewidth=0.8, linestyle=":")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set_xlabel("Speed as a share of the hardware floor, labelled with the time per layer")
    axes.set_title(results.hardware + ("" if has_dtypes else f", {rows[0].dtype}"), fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(
        legend.values(), legend.keys(), loc="outside lower center", ncols=3, frameon=False, fontsize=9
    )
    return figure


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON file of a run")
    parser.add_argument("svg", type=Path)
    parser.add_argument("--part", default="cells", choices=["cells", "merge", "policy", "random"])
    args = parser.parse_args(argv)
    try:
        figure = draw(Results.load(args.results), args.part)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    # Text stays text, and the same results give the same bytes.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "cascadekv"}):
        figure.savefig(args.svg, format="svg", metadata={"Date": None})


if __name__ == "__main__":
    main(sys.argv[1:])
