"""One vLLM engine in this process, and the measurements on it."""

import contextlib
import itertools
import os
import tempfile
import time
from typing import Any
from unittest import mock

import cascadekv.vllm
import numpy as np
import torch
import transformers

from ..generation.jobs import Job
from ..generation.trial import SHAPES

#: The logits of this many tokens are compared, at each of this many steps.
_COMPARED_TOKENS, _COMPARED_STEPS = 128, 8


class Engine:
    def __init__(self, model: str, backend: str | None, longest: int, options: dict[str, Any]) -> None:
        # vLLM would report its usage, and find its own address by a socket to an outside host.
        os.environ.update(
            VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_ENABLE_V1_MULTIPROCESSING="0"
        )
        import vllm

        cascadekv.vllm.register()  # For a build that is on the path, but not installed.
        defaults = {"dtype": "bfloat16", "max_num_seqs": 256, "gpu_memory_utilization": 0.8}
        options = {**defaults, "attention_backend": backend, "skip_tokenizer_init": True, **options}
        self._vllm = vllm
        with tempfile.TemporaryDirectory() as folder:
            if model in SHAPES:
                shape = {**SHAPES[model], "max_position_embeddings": longest}
                transformers.LlamaConfig(**shape, architectures=["LlamaForCausalLM"]).save_pretrained(folder)
                self._llm = vllm.LLM(folder, load_format="dummy", **options)
                self._llm.apply_model(_draw_weights)
            else:
                self._llm = vllm.LLM(model, **options)
        self._vocabulary = self._llm.model_config.get_vocab_size()
        (self._backends,) = self._llm.apply_model(_backends_of)

    def describe(self) -> str:
        device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
        names = ", ".join(sorted(backend.__name__ for backend in self._backends))
        return f"{names}; vLLM {self._vllm.__version__}, torch {torch.__version__}, {device}"

    def seconds(self, job: Job) -> float:
        """From new prompts to the last token."""
        prompts = torch.randint(1, self._vocabulary, (job.prompts, job.prompt_tokens)).tolist()
        limits = list(itertools.islice(itertools.cycle(job.new_tokens), job.prompts))
        start = time.perf_counter()
        outputs = self._generate(prompts, [{"n": job.samples, "max_tokens": limit} for limit in limits])
        seconds = time.perf_counter() - start
        lengths = [[len(sample.token_ids) for sample in output.outputs] for output in outputs]
        if lengths != [[limit] * job.samples for limit in limits]:
            raise RuntimeError("some completions are not as long as the job asks")
        return seconds

    def logits(self, prefix: int, together: bool) -> np.ndarray:
        """`[requests, steps, tokens]`, less their mean, for 13 requests in two branches of one prefix.

        Each request may emit only one token, so every back end sees the same text.
        """
        rng = np.random.default_rng(0)
        root, *branches = (
            rng.integers(1, self._vocabulary, n).tolist() for n in (prefix, prefix // 2, prefix // 4)
        )
        prompts = [
            root + branches[n % 2] + rng.integers(1, self._vocabulary, n + 1).tolist() for n in range(13)
        ]
        compared = list(range(_COMPARED_TOKENS))
        common = {"temperature": 0, "max_tokens": _COMPARED_STEPS, "logprob_token_ids": compared}
        options = [{**common, "allowed_token_ids": [_COMPARED_TOKENS + n]} for n in range(len(prompts))]
        size, outputs = len(prompts) if together else 1, []
        for first in range(0, len(prompts), size):
            self._llm.reset_prefix_cache()
            outputs += self._generate(prompts[first : first + size], options[first : first + size])
        steps = (output.outputs[0].logprobs for output in outputs)
        logprobs = np.array([[[step[token].logprob for token in compared] for step in own] for own in steps])
        return np.asarray(logprobs - logprobs.mean(-1, keepdims=True))

    def _generate(self, prompts: list[list[int]], options: list[dict[str, Any]]) -> Any:
        sampling = [self._vllm.SamplingParams(ignore_eos=True, detokenize=False, **own) for own in options]
        return self._llm.generate([{"prompt_token_ids": ids} for ids in prompts], sampling, use_tqdm=False)


def waiting_for_tables() -> contextlib.AbstractContextManager[object]:
    """Makes the host wait for each step's table, which shows what `Plan.queue_update` gains."""
    queue_update = cascadekv.Plan.queue_update

    def waiting(plan: cascadekv.Plan, block_table: torch.Tensor, *others: Any) -> None:
        block_table.cpu()
        queue_update(plan, block_table, *others)

    return mock.patch.object(cascadekv.Plan, "queue_update", waiting)


def _draw_weights(model: torch.nn.Module) -> None:
    """vLLM's dummy weights are so small that the logits would not depend on the attention."""
    torch.manual_seed(0)
    for weight in model.parameters():
        weight.data.fill_(1) if weight.dim() == 1 else weight.data.normal_(0, weight.shape[1] ** -0.5)


def _backends_of(model: Any) -> set[Any]:
    return {layer.get_attn_backend() for layer in model.modules() if hasattr(layer, "get_attn_backend")}
