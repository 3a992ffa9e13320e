"""Times whole sampling jobs, from the prompts to the last token, at temperature 1 and with no stop token."""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from cascadekv import hf

from .recipes import RECIPES
from .trial import SHAPES, load


class Job(NamedTuple):
    prompts: int
    prompt_tokens: int
    samples: int
    new_tokens: tuple[int, ...]
    """Cycled over the prompts."""

    def divided(self, divisor: int) -> "Job":
        prompts, prompt_tokens, samples, *new_tokens = (
            -(-size // divisor) for size in (*self[:3], *self.new_tokens)
        )
        return Job(prompts, prompt_tokens, samples, tuple(new_tokens))


JOBS = {
    "best-of-64": Job(1, 4096, 64, (256,)),
    "long-document": Job(1, 32768, 128, (64,)),
    "rollouts": Job(16, 1024, 16, (256,)),
    "agent-rollouts": Job(8, 8192, 32, (32, 256, 96, 48, 160, 64, 384, 24)),
    "unshared": Job(128, 256, 1, (256,)),
}
#: A short first call that reaches the jobs' batch sizes. Its time is mostly that of compiling and capturing.
START_UP = Job(8, 40, 32, (2, 4, 6, 8, 10, 12, 14, 16))

Run = Callable[[torch.Tensor, int, list[int]], list[int]]
"""From prompts, samples of each and limits for each, to the length of every completion."""


def _sampler(model: Any, compile: bool) -> Run:
    sampler = hf.Sampler(model, compile=compile)

    def run(prompts: torch.Tensor, samples: int, limits: list[int]) -> list[int]:
        groups = sampler.sample(prompts, samples, max_new_tokens=limits, stop_token_ids=[])
        return [len(completion.tokens) for group in groups for completion in group]

    return run


def _ours(model: Any, prompts: torch.Tensor, samples: int, **options: Any) -> Any:
    return hf.generate(model, prompts, num_return_sequences=samples, **options)


def _stock(model: Any, prompts: torch.Tensor, samples: int, **options: Any) -> Any:
    return model.generate(
        prompts, attention_mask=torch.ones_like(prompts), num_return_sequences=samples, **options
    )


def _generate(model: Any, generate: Callable[..., Any]) -> Run:
    @torch.no_grad()
    def run(prompts: torch.Tensor, samples: int, limits: list[int]) -> list[int]:
        options = {"do_sample": True, "top_k": None, "eos_token_id": None, "max_new_tokens": max(limits)}
        ids = generate(model, prompts.to(model.device), samples, **options).cpu()
        # It has one limit for all rows, so it draws more tokens than the job asks for.
        return [min(limit, ids.shape[1] - prompts.shape[1]) for limit in limits for _ in range(samples)]

    return run


WAYS: dict[str, Callable[[Any], Run]] = {
    "stock": lambda model: _generate(model, _stock),
    "stock-copies": lambda model: _generate(model, RECIPES["dynamic"]),  # It prefills each prompt once.
    "generate": lambda model: _generate(model, _ours),
    "sampler": lambda model: _sampler(model, compile=False),
    "compiled": lambda model: _sampler(model, compile=True),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generation.jobs", description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument(
        "--models",
        nargs="+",
        default=["llama-3-8b-shape", "qwen-1.5b-shape"],
        help=f"Hugging Face names, or random weights: {', '.join(SHAPES)}",
    )
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=["generate", "sampler", "compiled"])
    parser.add_argument("--jobs", nargs="*", choices=JOBS, default=list(JOBS))
    parser.add_argument("--rounds", type=int, default=1, help="each has new prompts, and the fastest counts")
    parser.add_argument(
        "--divide", type=int, default=1, help="makes every size of a job smaller, for a dry run"
    )
    parser.add_argument(
        "--vllm",
        action="append",
        default=[],
        nargs="?",
        const="{}",
        metavar="JSON",
        help="also times vLLM, with these arguments of vllm.LLM. Of several, the best counts for each job",
    )
    arguments = parser.parse_args()

    # vLLM takes most of the memory, so it goes first.
    peers = {name: [_vllm(name, engine, arguments) for engine in arguments.vllm] for name in arguments.models}
    print(f"{arguments.dtype}, torch {torch.__version__}, transformers {transformers.__version__}, seconds\n")
    print(f"| model | way | start-up |{''.join(f' {job} |' for job in arguments.jobs)}")
    print("|---|---|" + "--:|" * (1 + len(arguments.jobs)))
    for name in arguments.models:
        for engine, times in zip(arguments.vllm, peers[name], strict=True):
            print(f"| {name} | vLLM {engine} | |{''.join(f' {times[job]:.2f} |' for job in arguments.jobs)}")
        model = load(name, arguments.dtype, arguments.device)
        for way in arguments.ways:
            run, vocabulary = WAYS[way](model), model.config.vocab_size
            print(
                f"| {name} | {way} | {_cell(run, START_UP.divided(arguments.divide), vocabulary)} |", end=""
            )
            for job in arguments.jobs:
                peer = min((times[job] for times in peers[name]), default=None)
                cell = _cell(run, JOBS[job].divided(arguments.divide), vocabulary, arguments.rounds, peer)
                print(f" {cell} |", end="", flush=True)
            print()
            del run  # A sampler sizes its cache by the memory that is free.


def _vllm(model: str, engine: str, arguments: argparse.Namespace) -> dict[str, float]:
    """The seconds of each job with vLLM's own attention, from a process of its own."""
    settings = json.dumps({"dtype": arguments.dtype} | json.loads(engine))
    options = [f"--model={model}", f"--engine={settings}", f"--rounds={arguments.rounds}", "--times-only"]
    with tempfile.TemporaryDirectory() as folder:
        options += [f"--shrink={arguments.divide}", f"--output={folder}", "--jobs", *arguments.jobs]
        subprocess.run(
            [sys.executable, "-m", "benchmarks.vllm", "stock", *options], check=True, stdout=sys.stderr
        )
        results = json.loads(Path(folder, "stock.json").read_text())
    return {job: times["seconds"] for job, times in results["jobs"].items()}


def _cell(run: Run, job: Job, vocabulary: int, rounds: int = 1, peer: float | None = None) -> str:
    """The least time, and after it the speed against `peer`."""
    try:
        seconds = min(_seconds(run, job, vocabulary) for _ in range(rounds))
    except torch.OutOfMemoryError:
        return "out of memory"
    return f"{seconds:.2f}" if peer is None else f"{seconds:.2f} ({peer / seconds:.2f}x)"


def _seconds(run: Run, job: Job, vocabulary: int) -> float:
    prompts = torch.randint(1, vocabulary, (job.prompts, job.prompt_tokens))
    limits = list(itertools.islice(itertools.cycle(job.new_tokens), job.prompts))
    start = time.perf_counter()
    lengths = run(prompts, job.samples, limits)
    seconds = time.perf_counter() - start
    if lengths != [limit for limit in limits for _ in range(job.samples)]:
        raise RuntimeError("some completions are not as long as the job asks")
    return seconds


if __name__ == "__main__":
    main()
