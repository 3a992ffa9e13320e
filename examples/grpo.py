"""Teaches a model by GRPO to answer in a few words. Each prompt is computed once in both halves of a step.

python examples/grpo.py [--device cuda]    # needs cascadekv[hf]
"""

import argparse

import torch
import transformers
from cascadekv import hf

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = ["the sea", "a compiler", "winter", "bread", "chess", "a violin"]
MAX_NEW_TOKENS = 24


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--samples", type=int, default=12)
    arguments = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    model.to(arguments.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
    sampler = hf.Sampler(model)

    for step in range(arguments.steps):
        chat = [{"role": "user", "content": f"Describe {TOPICS[step % len(TOPICS)]} in one short sentence."}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        (group,) = sampler.sample([prompt], arguments.samples, max_new_tokens=MAX_NEW_TOKENS, seed=step)
        sampler.release()  # The backward pass may use its memory.

        answers = [completion.tokens for completion in group]
        rewards = torch.tensor([1 - len(answer) / MAX_NEW_TOKENS for answer in answers])
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
        # With one update for each group, GRPO's clipped ratio is 1, and this has its gradient.
        logprobs = hf.logprobs(model, [prompt] * len(answers), answers)
        loss = -(advantages.to(model.device) * torch.stack([one.mean() for one in logprobs])).mean()
        loss.backward()  # type: ignore[no-untyped-call]
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

        text = tokenizer.decode(answers[0], skip_special_tokens=True)
        print(f"step {step:2}  reward {rewards.mean():.2f}  {text!r}", flush=True)


if __name__ == "__main__":
    main()
