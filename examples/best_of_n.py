"""Samples 16 answers to one long prompt, and keeps the one that the model finds most likely.

python examples/best_of_n.py [--device cuda]    # needs cascadekv[hf]
"""

import argparse
from pydoc_data.topics import topics

import torch
import transformers
from cascadekv import hf

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REQUEST = "In one sentence, what does the while statement do?"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--samples", type=int, default=16)
    arguments = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    model.to(arguments.device)
    text = "\n".join(topics[name] for name in ("if", "for", "while"))  # From Python's reference manual.
    chat = [{"role": "user", "content": f"{text}\n{REQUEST}"}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    prompt = inputs["input_ids"].to(arguments.device)

    torch.manual_seed(0)
    result = hf.generate(
        model,
        prompt,
        do_sample=True,
        temperature=0.7,
        num_return_sequences=arguments.samples,
        max_new_tokens=40,
        return_dict_in_generate=True,
        output_logits=True,
    )

    # The score of an answer is its mean log-probability, up to and including its end token.
    answers = result.sequences[:, prompt.shape[1] :]
    log_probabilities = model.compute_transition_scores(
        result.sequences, result.logits, normalize_logits=True
    )
    is_end = (answers == tokenizer.eos_token_id).long()
    is_counted = is_end.cumsum(1) - is_end == 0
    scores = log_probabilities.where(is_counted, 0).sum(1) / is_counted.sum(1)

    print(f"{len(answers)} answers to a prompt of {prompt.shape[1]} tokens, best first. {REQUEST}")
    for row in scores.argsort(descending=True):
        print(f"{scores[row]:6.2f}  {tokenizer.decode(answers[row], skip_special_tokens=True)!r}")


if __name__ == "__main__":
    main()
