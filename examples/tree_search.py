"""A tree search over the sentences of a story: each turn branches the likeliest stories so far.

A branch computes only its new sentence, because the sampler keeps the keys and values of earlier turns.

python examples/tree_search.py [--device cuda]    # needs cascadekv[hf]
"""

import argparse
import statistics
from typing import NamedTuple

import torch
import transformers
from cascadekv import hf

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REQUEST = "Tell a short story about a lighthouse keeper who finds a letter."


class Story(NamedTuple):
    tokens: list[int]
    logprobs: list[float]

    def score(self) -> float:
        return statistics.fmean(self.logprobs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--branches", type=int, default=4)
    parser.add_argument("--kept", type=int, default=2)
    arguments = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    sampler = hf.Sampler(model.to(arguments.device))
    chat = [{"role": "user", "content": REQUEST}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]

    stories = [Story([], [])]
    for turn in range(arguments.turns):
        sentences = sampler.sample(
            [prompt + story.tokens for story in stories],
            arguments.branches,
            max_new_tokens=32,
            temperature=0.8,
            stop_token_ids=tokenizer.encode(".", add_special_tokens=False),
            seed=turn,
        )
        branches = [
            Story(story.tokens + sentence.tokens, story.logprobs + sentence.logprobs)
            for story, group in zip(stories, sentences, strict=True)
            for sentence in group
        ]
        stories = sorted(branches, key=Story.score, reverse=True)[: arguments.kept]
        print(f"turn {turn + 1}: {stories[0].score():.2f}  {tokenizer.decode(stories[0].tokens)!r}")


if __name__ == "__main__":
    main()
