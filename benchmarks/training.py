"""Times the forward and backward pass of attention, and whole training steps, beside stock recipes."""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import cascadekv
import torch
from cascadekv import hf
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from .generation.trial import load

Step = Callable[[], object]

_FASTEST_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]
_REST_SECONDS = 0.05


class Groups(NamedTuple):
    prompts: int
    prompt_tokens: int
    samples: int
    new_tokens: int

    def tree(self) -> cascadekv.Tree:
        places = list(range(1 + self.samples)) * self.prompts
        lengths = [self.new_tokens if place else self.prompt_tokens for place in places]
        return cascadekv.Tree(lengths, [node - place if place else -1 for node, place in enumerate(places)])


class Setup(NamedTuple):
    dtype: str
    heads: tuple[int, int, int]
    cells: dict[str, Groups]
    model: str
    step: Groups
    checkpoints: bool
    """Whether the whole step uses gradient checkpointing, without which stock's does not fit in 80 GB."""


SETUPS = {
    "cuda": Setup(
        "bfloat16",
        (32, 8, 128),
        {
            "grpo-8x(1k+8x1k)": Groups(8, 1024, 8, 1024),
            "grpo-2x(8k+16x512)": Groups(2, 8192, 16, 512),
            "grpo-1x(16k+16x2k)": Groups(1, 16384, 16, 2048),
            "dpo-16x(2k+2x256)": Groups(16, 2048, 2, 256),
            "causal-8k": Groups(1, 8192, 0, 0),
        },
        "qwen-1.5b-shape",
        Groups(2, 4096, 8, 512),
        checkpoints=True,
    ),
    "cpu": Setup(
        "float32",
        (9, 3, 64),
        {
            "grpo-1x(1k+8x128)": Groups(1, 1024, 8, 128),
            "dpo-2x(1k+2x128)": Groups(2, 1024, 2, 128),
            "causal-2k": Groups(1, 2048, 0, 0),
        },
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        Groups(1, 255, 8, 24),
        checkpoints=False,
    ),
}


def attention_steps(groups: Groups, heads: tuple[int, int, int], dtype: str, device: str) -> dict[str, Step]:
    """`copies` repeats the prompt for each sample. The others are for a GPU: `flex` has a mask of the tree,
    and `levels` is a call for each level with the merges and gradient sums left out, so a bound.
    """
    q_heads, kv_heads, dim = heads
    prompts, prompt_tokens, samples, new_tokens = groups

    def both_passes(attend: Callable[..., Any], batch: int, queries: int, keys: int) -> Step:
        """Its arrays are `[batch, heads, tokens, dim]`, and lie token by token."""
        inputs = [
            torch.randn(batch, tokens, count, dim, dtype=getattr(torch, dtype), device=device)
            .transpose(1, 2)
            .requires_grad_()
            for tokens, count in ((queries, q_heads), (keys, kv_heads), (keys, kv_heads))
        ]
        upstream = torch.randn_like(inputs[0])
        return lambda: torch.autograd.grad(attend(*inputs), inputs, upstream)

    def ours(*arrays: torch.Tensor) -> Any:
        q, k, v = (array.squeeze(0).transpose(0, 1) for array in arrays)
        return cascadekv.tree_attention(q, k, v, tree).transpose(0, 1).unsqueeze(0)

    tree, length = groups.tree(), prompt_tokens + new_tokens
    tokens = len(tree.positions)
    steps = {
        "cascadekv": both_passes(ours, 1, tokens, tokens),
        "copies": both_passes(_sdpa, prompts * max(1, samples), length, length),
    }
    if device == "cpu":
        return steps
    levels = [both_passes(_sdpa, prompts, prompt_tokens, prompt_tokens)]
    if samples:
        levels += [
            both_passes(partial(_sdpa, is_causal=False), prompts, samples * new_tokens, prompt_tokens),
            both_passes(_sdpa, prompts * samples, new_tokens, new_tokens),
        ]
    return steps | {
        "deterministic": partial(_deterministically, steps["cascadekv"]),
        "flex": both_passes(_flex(tree, device), 1, tokens, tokens),
        "levels": lambda: [level() for level in levels],
    }


def _sdpa(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, is_causal: bool = True) -> torch.Tensor:
    with sdpa_kernel(_FASTEST_FIRST, set_priority=True):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=True)


def _flex(tree: cascadekv.Tree, device: str) -> Callable[..., Any]:
    """For a tree that lies depth first, in which a key is seen up to the end of its subtree."""
    lengths, parents = (torch.from_numpy(one).long().to(device) for one in (tree.lengths, tree.parents))
    ends = lengths.cumsum(0)
    ends = ends.scatter_reduce(0, parents[parents >= 0], ends[parents >= 0], "amax").repeat_interleave(
        lengths
    )

    def sees(_: Any, __: Any, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return (key <= query) & (query < ends[key])

    mask = torch.compile(create_block_mask)(sees, None, None, len(ends), len(ends), device)
    return partial(torch.compile(flex_attention, dynamic=False), block_mask=mask, enable_gqa=True)


def _deterministically(step: Step) -> object:
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.use_deterministic_algorithms(True)
    try:
        return step()
    finally:
        torch.use_deterministic_algorithms(False)


def model_steps(model: Any, groups: Groups) -> dict[str, Step]:
    """The loss of the completions, and its backward pass."""
    vocabulary, new = model.config.vocab_size, groups.new_tokens
    prompts = torch.randint(vocabulary, (groups.prompts, groups.prompt_tokens)).repeat_interleave(
        groups.samples, 0
    )
    completions = torch.randint(vocabulary, (len(prompts), new))
    ids = torch.cat([prompts, completions], 1).to(model.device)
    enabled = hf.enable(copy.deepcopy(model, {id(one): one for one in model.parameters()}))

    def padded(which: Any) -> Any:
        logits = which(input_ids=ids, logits_to_keep=new + 1, use_cache=False).logits[:, :-1]
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), ids[:, -new:].flatten())

    def step(loss: Callable[[], Any]) -> Step:
        return lambda: torch.autograd.grad(loss(), list(model.parameters()))

    return {
        "hf.logprobs": step(lambda: -torch.cat(hf.logprobs(model, prompts, completions)).mean()),
        "hf.enable": step(lambda: padded(enabled)),
        "stock": step(lambda: padded(model)),
    }


def median_seconds(steps: dict[str, Step], device: str, rounds: int) -> dict[str, float]:
    """The steps take turns, after a round that is not counted."""
    seconds = _cpu_seconds if device == "cpu" else _gpu_seconds
    samples = [{name: seconds(step) for name, step in steps.items()} for _ in range(1 + rounds)]
    return {name: statistics.median(sample[name] for sample in samples[1:]) for name in steps}


def _cpu_seconds(step: Step) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def _gpu_seconds(step: Step) -> float:
    """After a rest and one more run, so that the card's clock does not depend on the step before."""
    time.sleep(_REST_SECONDS)
    start, end = (torch.Event(enable_timing=True) for _ in range(2))
    step()
    start.record()
    step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def print_table(title: str, rows: dict[str, dict[str, float]], factor: float) -> None:
    columns = list(next(iter(rows.values())))
    print(f"\n| {title} | {' | '.join(columns)} |\n|---|" + "--:|" * len(columns))
    for name, row in rows.items():
        print(f"| {name} | {' | '.join(f'{factor * value:.3g}' for value in row.values())} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    parser.add_argument("--device", choices=SETUPS, default="cuda")
    parser.add_argument("--parts", nargs="+", choices=["attention", "step"], default=["attention", "step"])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    device, setup = arguments.device, SETUPS[arguments.device]
    print(f"{setup.dtype}, torch {torch.__version__}, {torch.get_num_threads()} threads")
    if "attention" in arguments.parts:
        cells = {
            name: median_seconds(
                attention_steps(groups, setup.heads, setup.dtype, device), device, arguments.rounds
            )
            for name, groups in setup.cells.items()
        }
        print_table("attention, ms", cells, 1e3)
    if "step" in arguments.parts:
        model = load(setup.model, setup.dtype, device).train()
        if setup.checkpoints:
            model.gradient_checkpointing_enable()
        steps = model_steps(model, setup.step)
        print_table("step, s", {setup.model: median_seconds(steps, device, arguments.rounds)}, 1)
        if device == "cuda":
            print_table(
                "peak, GB", {setup.model: {name: _peak_bytes(step) for name, step in steps.items()}}, 1e-9
            )


def _peak_bytes(step: Step) -> float:
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated()


if __name__ == "__main__":
    main()
