"""Prefills one document, then asks it two batches of questions.

python examples/document_questions.py [--device cuda]    # needs cascadekv[hf]
"""

import argparse
from pydoc_data.topics import topics

import torch
import transformers
from cascadekv import hf

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCHES = (
    ("What is a code block?", "When is NameError raised?", "What does the global statement do?"),
    ("What is a free variable?", "Is a class definition a block?"),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    model.to(arguments.device)

    # The chat template is cut where the question goes: the document ends there, and each question resumes it.
    text = topics["naming"]  # From Python's reference manual.
    chat = [{"role": "user", "content": f"{text}\nAnswer in one sentence.\n<question>"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    before, after = prompt.split("<question>")
    document = hf.prefill(model, tokenizer(before, add_special_tokens=False, return_tensors="pt").input_ids)

    for questions in BATCHES:
        ids = [tokenizer.encode(question + after, add_special_tokens=False) for question in questions]
        for question, answer in zip(questions, document.generate(ids, max_new_tokens=40), strict=True):
            print(f"Q: {question}\nA: {tokenizer.decode(answer, skip_special_tokens=True)}\n")


if __name__ == "__main__":
    main()
