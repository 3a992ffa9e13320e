"""Times whole sampling jobs in vLLM and compares logits. Run it once for each back end, on one machine.

Each run saves its results, and the second prints the comparison.
"""

import argparse
import json
import statistics
import sys
from pathlib import Path
from typing import Any

import numpy as np

from ..generation.jobs import JOBS, Job
from ..generation.trial import SHAPES
from .engine import Engine, waiting_for_tables

_SIDES = ("stock", "cascadekv")
#: Logits may differ from the stock ones by this many times the stock back end's own rounding error.
_MOST_ERROR_RATIO = 3
#: In float32, that error may be none.
_NEGLIGIBLE_ERROR = 1e-3


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.vllm", description=__doc__)
    parser.add_argument("side", choices=_SIDES)
    parser.add_argument(
        "--model",
        default="llama-3-8b-shape",
        help=f"a Hugging Face name, or random weights: {', '.join(SHAPES)}",
    )
    parser.add_argument("--stock-backend", help="such as FLASH_ATTN; by default vLLM chooses")
    parser.add_argument("--jobs", nargs="*", choices=JOBS, default=list(JOBS))
    parser.add_argument("--rounds", type=int, default=2, help="each has new prompts, and the fastest counts")
    parser.add_argument("--shrink", type=int, default=1, help="divides every size of the jobs, for a trial")
    parser.add_argument(
        "--engine", type=json.loads, default={}, help="further arguments of vllm.LLM, as JSON"
    )
    parser.add_argument(
        "--times-only", action="store_true", help="saves the jobs' times, and compares nothing"
    )
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks/vllm"))
    arguments = parser.parse_args()
    if arguments.rounds < 1 or arguments.shrink < 1:
        parser.error("--rounds and --shrink must be at least 1")

    arguments.output.mkdir(parents=True, exist_ok=True)
    files = {side: arguments.output / f"{side}.json" for side in _SIDES}
    files[arguments.side].write_text(json.dumps(_measure(arguments)))
    if arguments.times_only or not all(file.exists() for file in files.values()):
        return 0
    stock, ours = (json.loads(file.read_text()) for file in files.values())
    if stock["case"] != ours["case"]:
        print(
            f"\nThe other side's results in {arguments.output} are of another case. Run it again to compare."
        )
        return 0
    print(f"\n{arguments.model}\n{stock['engine']}\n{ours['engine']}\n")
    _print_times(stock, ours)
    return 0 if _logits_agree(stock, ours) else 1


def _measure(arguments: argparse.Namespace) -> dict[str, Any]:
    is_stock, shrink = arguments.side == "stock", arguments.shrink
    backend = arguments.stock_backend if is_stock else "CUSTOM"
    engine = Engine(arguments.model, backend, 40960 // shrink, arguments.engine)
    results: dict[str, Any] = {
        "case": [arguments.model, arguments.jobs, shrink, arguments.engine, arguments.times_only],
        "engine": engine.describe(),
        "jobs": {},
    }
    if not arguments.times_only:
        results["logits"] = engine.logits(4096 // shrink, together=True).tolist()
        if is_stock:
            results["logits alone"] = engine.logits(4096 // shrink, together=False).tolist()

    def least_seconds(job: Job) -> float:
        return min(engine.seconds(job) for _ in range(arguments.rounds))

    for name in arguments.jobs:
        job = _warmed_up(engine, name, shrink)
        times = results["jobs"][name] = {"seconds": least_seconds(job)}
        if arguments.times_only:
            continue
        if not is_stock:
            with waiting_for_tables():
                times["waiting"] = least_seconds(job)
        print(name, times, flush=True)
    return results


def _warmed_up(engine: Engine, name: str, shrink: int) -> Job:
    job = JOBS[name].divided(shrink)
    engine.seconds(job._replace(new_tokens=(4,)))
    return job


def _print_times(stock: dict[str, Any], ours: dict[str, Any]) -> None:
    print("| job | stock, s | cascadekv, s | speed-up | cascadekv waiting for tables, s |")
    print("|---|--:|--:|--:|--:|")
    shared = []
    for name, theirs in stock["jobs"].items():
        own = ours["jobs"][name]
        ratio = theirs["seconds"] / own["seconds"]
        shared += [ratio] if JOBS[name].samples > 1 else []
        cells = theirs["seconds"], own["seconds"], ratio, own["waiting"]
        print(f"| {name} |{''.join(f' {cell:.2f} |' for cell in cells)}")
    if shared:
        print(f"\nThe geometric mean over the shared jobs is {statistics.geometric_mean(shared):.2f}.")


def _logits_agree(stock: dict[str, Any], ours: dict[str, Any]) -> bool:
    def worst_error(logits: list[Any]) -> float:
        right = np.array(stock["logits"])
        return float((np.linalg.norm(logits - right, axis=-1) / np.linalg.norm(right, axis=-1)).max())

    error, rounding = worst_error(ours["logits"]), worst_error(stock["logits alone"])
    print(f"\nLogits differ from the stock back end's by at most {error:.1e} in relative L2.")
    print(f"Its own differ by {rounding:.1e} when it runs the requests one by one.")
    return error <= max(_MOST_ERROR_RATIO * rounding, _NEGLIGIBLE_ERROR)


if __name__ == "__main__":
    sys.exit(main())
