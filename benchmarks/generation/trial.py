"""The time and peak memory of one recipe on one case."""

import gc
import itertools
import re
import statistics
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from .recipes import OURS, RECIPES

#: Models with random weights, which need no download.
SHAPES: dict[str, dict[str, Any]] = {
    "llama-3-8b-shape": {
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rope_parameters": {"rope_type": "default", "rope_theta": 500000.0},
    },
    "qwen-1.5b-shape": {
        "vocab_size": 151936,
        "hidden_size": 1536,
        "intermediate_size": 8960,
        "num_hidden_layers": 28,
        "num_attention_heads": 12,
        "num_key_value_heads": 2,
        "max_position_embeddings": 131072,
    },
    "qwen3.5-9b-shape": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 8,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "max_position_embeddings": 131072,
    },
    "gemma-4-e4b-shape": {
        "model_type": "gemma4_text",
        "vocab_size": 262144,
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 42,
        "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 7,
        "num_kv_shared_layers": 18,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "global_head_dim": 512,
        "sliding_window": 512,
    },
    "tiny": {
        "vocab_size": 256,
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
    },
}
SHAPES["tiny-qwen3.5"] = SHAPES["tiny"] | {
    "model_type": "qwen3_5_text",
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
    **dict.fromkeys(["head_dim", "linear_key_head_dim", "linear_value_head_dim"], 32),
}
SHAPES["tiny-gemma-4"] = SHAPES["tiny"] | {
    "model_type": "gemma4_text",
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": 32,
    "vocab_size_per_layer_input": 256,
    "hidden_size_per_layer_input": 16,
}
_WARM_UP_TOKENS = 64
_RESET_PEAK_RSS = "5"


class Case(NamedTuple):
    model: str
    dtype: str
    device: str
    samples: int
    prompt_tokens: int
    new_tokens: int


class Timing(NamedTuple):
    first_token_s: float
    step_ms: float
    peak_bytes: int
    logits: list[float]
    """The logits of the first token, which is computed from the copied or forked cache."""


class _Clock:
    """A logits processor that notes when each step's logits are ready."""

    def __init__(self, device: str) -> None:
        self._is_gpu = device != "cpu"
        self.times: list[float] = []
        self.gpu_bytes = 0
        self.logits: torch.Tensor | None = None

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if self._is_gpu:
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())
        if self.logits is None:
            self.logits = scores[-1].clone()
        if self._is_gpu:  # From the driver, because torch does not see cascadekv's pool.
            free, total = torch.cuda.mem_get_info()
            self.gpu_bytes = max(self.gpu_bytes, total - free)
        return scores


def config_of(name: str) -> Any:
    if name in SHAPES:
        return transformers.AutoConfig.for_model(**{"model_type": "llama", **SHAPES[name]})
    return transformers.AutoConfig.from_pretrained(name)


def run(case: Case, recipe: str) -> Timing:
    if case.device != "cpu":
        _release_earlier_trials()
    model = load(case.model, case.dtype, case.device)
    generator = torch.Generator().manual_seed(0)
    prompt = torch.randint(model.config.vocab_size, (1, case.prompt_tokens), generator=generator)
    prompt = prompt.to(case.device)
    options = {"do_sample": True, "eos_token_id": None, "pad_token_id": 0}
    clock = _Clock(case.device)
    with torch.no_grad():
        # Compiling for the short prompt would only make the real one compile again.
        warm_up = RECIPES[recipe.removesuffix("-compiled")]
        warm_up(model, prompt[:, :_WARM_UP_TOKENS], case.samples, max_new_tokens=2, **options)
        if case.device != "cpu":
            torch.cuda.synchronize()
        else:  # Loading holds the checkpoint beside the converted weights, and that peak would hide ours.
            Path("/proc/self/clear_refs").write_text(_RESET_PEAK_RSS)
        start = time.perf_counter()
        RECIPES[recipe](
            model, prompt, case.samples, max_new_tokens=case.new_tokens, logits_processor=[clock], **options
        )
    assert clock.logits is not None
    step = statistics.median(later - earlier for earlier, later in itertools.pairwise(clock.times))
    return Timing(clock.times[0] - start, 1e3 * step, clock.gpu_bytes or _peak_rss(), clock.logits.tolist())


def cache_bytes(case: Case, recipe: str) -> int:
    """The least that a recipe's keys and values take."""
    config = config_of(case.model)
    dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    per_token = 2 * config.num_hidden_layers * config.num_key_value_heads * dim
    tokens = case.prompt_tokens * (1 if recipe == OURS else case.samples) + case.new_tokens * case.samples
    return int(tokens * per_token * getattr(torch, case.dtype).itemsize)


def _release_earlier_trials() -> None:
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


def load(name: str, dtype: str, device: str) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    options = {"dtype": getattr(torch, dtype), "attn_implementation": "sdpa"}
    if name not in SHAPES:
        return transformers.AutoModelForCausalLM.from_pretrained(name, **options).to(device)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config_of(name), **options).eval()


def _peak_rss() -> int:
    """Unlike `ru_maxrss`, this does not inherit the parent's peak."""
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) << 10
