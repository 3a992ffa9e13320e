"""Times best-of-n sampling from a chat model, whose samples end at their own lengths.

Each way draws other samples, so they are compared by the tokens that they give in a second.
"""

import argparse
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from cascadekv import hf

from .trial import load

_REQUEST = "In one sentence, what does the while statement do?"
_PEER = "generate_batch"

Way = Callable[[Any, torch.Tensor, transformers.GenerationConfig], list[int]]
"""From a model, one prompt and the settings, to the length of each sample with its end token."""


def _sampler(model: Any, prompt: torch.Tensor, config: Any) -> list[int]:
    (samples,) = hf.Sampler(model).sample(
        prompt, config.num_return_sequences, max_new_tokens=config.max_new_tokens
    )
    return [len(sample.tokens) for sample in samples]


def _generate_batch(model: Any, prompt: torch.Tensor, config: Any) -> list[int]:
    # By default it would first fill most of the free memory with its cache.
    sizes = transformers.ContinuousBatchingConfig(
        num_blocks=4 * config.num_return_sequences, max_batch_tokens=2048
    )
    results = model.generate_batch(prompt.tolist(), config, sizes)
    return [len(result.generated_tokens) for result in results.values()]


def _padded(generate: Callable[..., Any]) -> Way:
    def run(model: Any, prompt: torch.Tensor, config: Any) -> list[int]:
        ids = generate(model, prompt, attention_mask=torch.ones_like(prompt), generation_config=config)
        is_end = (ids[:, prompt.shape[1] :] == config.eos_token_id).long()
        return [int(length) for length in (is_end.cumsum(1) - is_end == 0).sum(1)]

    return run


WAYS: dict[str, Way] = {
    _PEER: _generate_batch,
    "generate": _padded(lambda model, *inputs, **options: model.generate(*inputs, **options)),
    "hf.generate": _padded(hf.generate),
    "hf.Sampler": _sampler,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generation.uneven", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--samples", type=int, default=16)
    parser.add_argument("--new-tokens", type=int, default=128, help="at most")
    parser.add_argument("--rounds", type=int, default=3, help="the ways take turns, and all rounds count")
    arguments = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model = load(arguments.model, arguments.dtype, arguments.device)
    text = "\n".join(topics[name] for name in ("if", "while"))  # From Python's reference manual.
    chat = [{"role": "user", "content": f"{text}\n{_REQUEST}"}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    prompt = inputs["input_ids"].to(arguments.device)
    config = transformers.GenerationConfig(
        do_sample=True,
        top_k=0,
        num_return_sequences=arguments.samples,
        max_new_tokens=arguments.new_tokens,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.eos_token_id,
    )

    seconds, tokens = dict.fromkeys(WAYS, 0.0), dict.fromkeys(WAYS, 0)
    for _ in range(arguments.rounds):
        for name, way in WAYS.items():
            start = time.perf_counter()
            lengths = way(model, prompt, config)
            seconds[name] += time.perf_counter() - start
            tokens[name] += sum(lengths)
            if len(lengths) != arguments.samples:
                raise RuntimeError(f"{name} gave {len(lengths)} samples, expected {arguments.samples}")

    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"{prompt.shape[1]} prompt tokens, {versions}\n")
    print(f"| way | seconds | tokens | tokens a second | against `{_PEER}` |\n|---|--:|--:|--:|--:|")
    rates = {name: tokens[name] / seconds[name] for name in WAYS}
    for name, rate in rates.items():
        means = f"{seconds[name] / arguments.rounds:.1f} | {tokens[name] / arguments.rounds:.0f}"
        print(f"| `{name}` | {means} | {rate:.1f} | {rate / rates[_PEER]:.2f} |")


if __name__ == "__main__":
    main()
