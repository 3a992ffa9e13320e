"""Times `hf.generate` beside the stock recipes that prefill once and copy the cache for each sample."""

import argparse
import math
import multiprocessing
import os
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor

import cascadekv
import torch
import transformers

from .recipes import OURS, RECIPES
from .trial import SHAPES, Case, Timing, cache_bytes, run

_DEFAULTS = {
    "cpu": ("HuggingFaceTB/SmolLM2-135M-Instruct", "float32", ["16x2000"]),
    "cuda": ("llama-3-8b-shape", "bfloat16", ["128x32768", "64x4096"]),
}
#: The bound on the relative L2 difference between a recipe's first logits and cascadekv's.
_TOLERANCE = {"float32": 1e-4, "float16": 5e-2, "bfloat16": 2.5e-1}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generation", description=__doc__)
    parser.add_argument("--device", choices=_DEFAULTS, default="cpu")
    parser.add_argument("--model", help=f"a Hugging Face name, or random weights: {', '.join(SHAPES)}")
    parser.add_argument("--dtype", choices=_TOLERANCE)
    parser.add_argument("--cases", nargs="+", type=_size, metavar="SAMPLESxTOKENS")
    parser.add_argument("--recipes", nargs="+", choices=[name for name in RECIPES if name != OURS])
    parser.add_argument("--new-tokens", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=1, help="trials of each row, taken in turn")
    arguments = parser.parse_args()
    if arguments.new_tokens < 2 or arguments.rounds < 1:
        parser.error("a step needs --new-tokens of at least 2 and --rounds of at least 1")
    device = arguments.device
    model, dtype, sizes = _DEFAULTS[device]
    model, dtype = arguments.model or model, arguments.dtype or dtype
    stock = arguments.recipes or ["static", "dynamic", *(["static-compiled"] if device == "cuda" else [])]

    found = next((one for one in cascadekv.devices() if one.name.startswith(device)), None)
    if found is None:
        parser.error(f"cascadekv cannot use {device}; python -m cascadekv info says why")
    print(f"{model}, {dtype}, {found.description}")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}")
    agreements = [
        _compare(Case(model, dtype, device, samples, tokens, arguments.new_tokens), stock, arguments.rounds)
        for samples, tokens in arguments.cases or map(_size, sizes)
    ]
    return 0 if all(agreements) else 1


def _size(text: str) -> tuple[int, int]:
    samples, tokens = map(int, text.split("x"))
    if samples < 1 or tokens < 2:
        raise ValueError(text)
    return samples, tokens


def _compare(case: Case, stock: list[str], rounds: int) -> bool:
    """Prints one table. Returns whether cascadekv ran, and all that ran agree with it."""
    rows = [(case, recipe) for recipe in (OURS, *stock)]
    if case.device == "cpu" and case.samples > 1:
        rows.append((case._replace(samples=1), OURS))
    earlier = [[_trial(*row) for row in rows] for _ in range(rounds - 1)]

    print(f"\n{case.samples} samples of {case.prompt_tokens} tokens, {case.new_tokens} new tokens each\n")
    print("| recipe | samples | first token, s | step, ms | peak memory, GB | logits differ by |")
    print("|---|--:|--:|--:|--:|--:|")
    ours: Timing | None = None
    agrees = True
    for place, (own, recipe) in enumerate(rows):
        results = [*(trials[place] for trials in earlier), _trial(own, recipe)]
        if failure := next((result for result in results if isinstance(result, str)), None):
            print(f"| {recipe} | {own.samples} | {failure} | | | |", flush=True)
            continue
        timings = [result for result in results if isinstance(result, Timing)]
        ours = timings[0] if place == 0 else ours
        first, step, peak = (statistics.median(timing[:3][field] for timing in timings) for field in range(3))
        error = (
            math.nan if ours is None else math.dist(timings[0].logits, ours.logits) / math.hypot(*ours.logits)
        )
        agrees &= error <= _TOLERANCE[case.dtype]
        cells = f"{first:.2f} | {step:.1f} | {peak / 1e9:.2f} | {error:.1e}"
        print(f"| {recipe} | {own.samples} | {cells} |", flush=True)
    return agrees and ours is not None


def _trial(case: Case, recipe: str) -> Timing | str:
    """The measurements, or why there are none."""
    if case.device == "cpu":
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    else:
        memory = torch.cuda.get_device_properties(0).total_memory
    if (needed := cache_bytes(case, recipe)) > memory:
        return f"not run: its cache needs {needed / 1e9:.0f} GB of {memory / 1e9:.0f}"
    try:
        if case.device != "cpu":
            return run(case, recipe)
        # A process does not give all freed memory back, so the peak of one trial would hide the next one's.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(run, case, recipe).result()
    except (MemoryError, torch.OutOfMemoryError):
        return "out of memory"


if __name__ == "__main__":
    sys.exit(main())
