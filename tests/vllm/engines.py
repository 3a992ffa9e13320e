"""Runs real vLLM engines, each in a process of its own."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from typing import NamedTuple
from unittest import mock

import numpy as np
import transformers
from tiny_models import VOCABULARY

OURS = "CUSTOM"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
IS_OLD_RELEASE = version("vllm").startswith("0.26")
#: The token budget cuts the prompts into chunks, which share their steps with decoding requests.
OPTIONS = {
    "dtype": "float32",
    "enforce_eager": True,
    "async_scheduling": False,
    "block_size": 32,
    "max_model_len": 512,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 96,
    "kv_cache_memory_bytes": 128 << 20,
    "gpu_memory_utilization": 0.1,
    "compilation_config": {"custom_ops": ["none"]},  # Norms and activations in plain torch.
    **({} if IS_OLD_RELEASE else {"kernel_config": {"enable_jit_warmup": False}}),
}
#: Runs the model runner that a GPU gets, with its Triton kernels interpreted. Without it, vLLM 0.36 runs
#: one for the CPU alone, and 0.26 its older one for GPUs.
GPU_RUNNER = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["vllm.entrypoints.llm", "vllm.v1.worker.cpu_worker"])


class Seen(NamedTuple):
    """A step that cascadekv planned."""

    q_lens: list[int]
    #: The most requests with a prefix in common.
    sharers: int


class Result(NamedTuple):
    tokens: list[list[int]]
    logprobs: np.ndarray
    cached_tokens: list[int]
    #: For each rank, the classes of its attention layers with their KV heads.
    layers: list[set[tuple[str, int]]]
    #: With one rank.
    steps: list[Seen]
    replays: int


def forest():
    """Six prompts: two branches of two, one that has only their root, and a stranger."""
    rng = np.random.default_rng(0)
    root, left, right, *own = (
        rng.integers(3, VOCABULARY, n).tolist() for n in (130, 70, 40, 1, 9, 33, 5, 20, 45)
    )
    stems = [root + left, root + left, root + right, root + right, root, []]
    return [stem + tail for stem, tail in zip(stems, own, strict=True)]


def stories():
    """Four prompts for SmolLM2."""
    story = "The baker rose before dawn to light the oven, and the smell of bread crept down the street. " * 6
    endings = ["Why did she rise early?", "Then, one winter,", "In French, that is:", "1, 2, 3,"]
    return transformers.AutoTokenizer.from_pretrained(SMOLLM)([story + one for one in endings]).input_ids


def generate(model, backend, prompts=None, *, environment=None, change=None, **options):
    """Greedy completions. `backend` is None for vLLM's own, and `change` is first applied to the model."""
    context = multiprocessing.get_context("spawn") if environment else _forks
    options = {**OPTIONS, "attention_backend": backend, "skip_tokenizer_init": True, **options}
    with mock.patch.dict(os.environ, environment or {}), ProcessPoolExecutor(1, context) as process:
        return process.submit(_generate, model, prompts or forest(), change, options).result()


def _generate(model, prompts, change, options):
    from cascadekv.vllm._plans import Planner
    from cpu_platform import graphs
    from vllm import LLM, SamplingParams

    llm, steps, plan_step = LLM(model, **options), [], Planner.step
    if "cudagraph_capture_sizes" in options["compilation_config"]:
        llm.collective_rpc(graphs.capture)
    if change:
        llm.apply_model(change)

    def watch(planner, batch):
        step = plan_step(planner, batch)
        nodes = [node for plan in step.plans.values() for node in plan.describe().nodes]
        steps.append(Seen(batch.query_starts.diff().tolist(), max(node.requests for node in nodes)))
        return step

    greedy = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=0, detokenize=False)
    with mock.patch.object(Planner, "step", watch):
        outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], greedy, use_tqdm=False)
    samples = [output.outputs[0] for output in outputs]
    result = Result(
        tokens=[list(sample.token_ids) for sample in samples],
        logprobs=np.array(
            [
                [one[token].logprob for token, one in zip(s.token_ids, s.logprobs, strict=True)]
                for s in samples
            ]
        ),
        cached_tokens=[output.num_cached_tokens for output in outputs],
        layers=llm.apply_model(_describe_layers),
        steps=steps,
        replays=graphs.Graph.replays,
    )
    llm.llm_engine.engine_core.shutdown()
    return result


def attention_layers(model):
    return [module for module in model.modules() if hasattr(module, "impl")]


def _describe_layers(model):
    return {(type(layer.impl).__name__, layer.num_kv_heads) for layer in attention_layers(model)}


def assert_same(ours, stock):
    assert all(name.startswith("CascadeKV") for rank in ours.layers for name, _ in rank)
    assert not any(name.startswith("CascadeKV") for rank in stock.layers for name, _ in rank)
    assert ours.tokens == stock.tokens
    assert len({token for tokens in stock.tokens for token in tokens}) > 12, "the model only repeats itself"
    np.testing.assert_allclose(ours.logprobs, stock.logprobs, atol=2e-3)
