"""Times cascadekv beside its peers and the hardware floor, checking each result against float64 first."""

import argparse
import dataclasses
import fnmatch
import importlib.metadata
import shlex
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import cascadekv
import torch

from .ceilings import measure_ceilings
from .contest import TOLERANCES, describe_failure
from .forests import random_forests
from .parts import attention, forms, host, merge, ragged
from .report import markdown
from .results import OURS, Results, Row
from .settings import Settings
from .workloads import DEFAULT_FILE, load_merge_shapes, load_workloads

_MEASURES: dict[str, Callable[[str, Any, Settings], Row]] = {
    "cells": attention.measure,
    "shapes": attention.measure,
    "latent": attention.measure,
    "forms": forms.measure,
    "ragged": ragged.measure,
    "merge": merge.measure,
    "host": host.measure,
    "policy": attention.measure,
    "random": attention.measure,
}
_DEFAULT_DTYPES = {"cuda": ("float16", "bfloat16"), "cpu": ("float32", "bfloat16", "float16")}


def main(argv: Sequence[str]) -> int:
    """Returns 1 if cascadekv itself failed on some workload. A peer's failure is only reported."""
    parser = _parser()
    args = parser.parse_args(argv)
    usable = {device.name.partition(":")[0]: device for device in reversed(cascadekv.devices())}
    if not torch.cuda.is_available():
        usable.pop("cuda", None)
    device = args.device or ("cuda" if "cuda" in usable else "cpu")
    if device not in usable:
        parser.error("cascadekv and torch must both have CUDA; see python -m cascadekv info")
    chosen = _choose(parser, args, device)

    dtypes = tuple(args.dtypes or _DEFAULT_DTYPES[device])
    hardware = usable[device].description
    if device == "cpu":
        torch.set_num_threads(cascadekv.get_num_threads())
    ceilings = measure_ceilings(device, dtypes[0])
    settings = Settings(device, dtypes, ceilings, not args.no_peers, args.widen_flashinfer)
    results = Results(
        shlex.join(["python", "-m", "benchmarks", *argv]), device, hardware, _versions(), ceilings
    )

    args.output.mkdir(parents=True, exist_ok=True)
    for part, workloads in chosen.items():
        for name, workload in workloads.items():
            for variant in _variants(part, settings):
                results.parts.setdefault(part, []).append(_measure(part, name, workload, variant))
                results.save(args.output / f"{device}.json")
                (args.output / f"{device}.md").write_text(markdown(results))
    print(markdown(results), end="")
    return int(results.ours_failed)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--device", choices=list(_DEFAULT_DTYPES), help="default: cuda if it is usable")
    add(
        "--parts", nargs="+", choices=list(_MEASURES), help="default: all on cuda or with --cells, else cells"
    )
    add("--cells", nargs="+", metavar="PATTERN", help="only the workloads with these names, such as 'gqa-*'")
    add("--dtypes", nargs="+", choices=list(TOLERANCES), help="on cuda, the peers run in the first")
    add("--output", type=Path, default=Path("build/benchmarks"), metavar="DIR", help="default: %(default)s")
    add(
        "--workloads",
        type=Path,
        default=DEFAULT_FILE,
        metavar="FILE",
        help="another file like workloads.json",
    )
    add("--forests", type=int, default=12, metavar="N", help="random forests to draw; default: %(default)s")
    add("--seed", type=int, default=0, help="the seed of the random forests")
    add("--no-peers", action="store_true", help="time only cascadekv")
    add(
        "--widen-flashinfer",
        action="store_true",
        help="also run FlashInfer outside float16 at dim 128, which can take it minutes to compile",
    )
    return parser


def _choose(
    parser: argparse.ArgumentParser, args: argparse.Namespace, device: str
) -> dict[str, Mapping[str, object]]:
    """The workloads of each part that was asked for."""
    known: dict[str, Mapping[str, object]] = {
        "cells": load_workloads(device, args.workloads),
        "shapes": load_workloads("shapes", args.workloads),
        "latent": load_workloads("latent", args.workloads),
        "forms": forms.FORMS,
        "ragged": ragged.PROMPTS,
        "merge": load_merge_shapes(args.workloads),
        "host": load_workloads("host", args.workloads),
        "policy": load_workloads("policy", args.workloads),
        "random": random_forests(args.forests, args.seed),
    }
    parts = args.parts or (list(known) if device == "cuda" or args.cells else ["cells"])
    names = [name for part in parts for name in known[part]]
    wanted: set[str] = set()
    for pattern in args.cells or ["*"]:
        if not (matches := fnmatch.filter(names, pattern)):
            parser.error(f"no workload matches {pattern!r}; the choices are {', '.join(names)}")
        wanted.update(matches)
    return {part: {name: shape for name, shape in known[part].items() if name in wanted} for part in parts}


def _variants(part: str, settings: Settings) -> Iterator[Settings]:
    """The settings of each row for one workload. On the CPU every dtype has its own floor and peer."""
    if part == "cells" and settings.device == "cpu":
        for dtype in settings.dtypes:
            yield _in_dtype(settings, dtype)
    elif part == "cells":
        yield settings
    else:
        peers = settings.peers and part != "policy"
        yield dataclasses.replace(_in_dtype(settings, settings.dtypes[0]), peers=peers)


def _in_dtype(settings: Settings, dtype: str) -> Settings:
    return dataclasses.replace(settings, dtypes=(dtype,), ceilings=settings.ceilings.for_dtype(dtype))


def _measure(part: str, name: str, workload: object, settings: Settings) -> Row:
    start = time.perf_counter()
    try:
        row = _MEASURES[part](name, workload, settings)
        if settings.device == "cuda":
            torch.cuda.empty_cache()
    except Exception as error:
        row = Row(name, settings.dtypes[0], str(workload), failures={OURS: describe_failure(error)})
    failed = f", failed: {', '.join(row.failures)}" if row.failures else ""
    print(f"{name} in {row.dtype} took {time.perf_counter() - start:.1f} s{failed}", file=sys.stderr)
    return row


def _versions() -> dict[str, str]:
    versions = {"cascadekv": cascadekv.__version__, "torch": str(torch.__version__)}
    for name, package in (("FlashInfer", "flashinfer-python"), ("FA from vLLM", "vllm")):
        for found in importlib.metadata.distributions(name=package):
            versions.setdefault(name, found.version)
    return versions


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
