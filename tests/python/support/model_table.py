"""Writes docs/models.md from the outcomes of the test of all models, and reads it back."""

import re
from collections import Counter, defaultdict

import transformers

_PAGE = """# Models

`make test-models` writes this page. It shrinks every causal-LM and image-text-to-text model of transformers
{version}, and gives it random weights. It runs padded batches of two sizes with stock calls between them, a
document and a sampler, and expects stock's tokens and its float32 logits to 1e-4 in relative L2.
[Generation](generation.md#models) explains the kinds of layer.

Names leave out `ForCausalLM`, and have `+` for `ForConditionalGeneration`.

## Equal to stock: {counts[equal]}

Those in bold are also equal with [images](generation.md#images). For the others, the test cannot make up an
image, or cascadekv refuses it. The kinds of layer are those of the shrunk model.

| kinds of layer | models |
|---|---|
{tables[equal]}

## Refused: {counts[refused]}

| cause | models |
|---|---|
{tables[refused]}

## Not tested: {counts[stock fails]}

Run `hf.verify` on these first.

| cause | models |
|---|---|
{tables[stock fails]}
"""


def short(name):
    return name.removesuffix("ForCausalLM").replace("ForConditionalGeneration", "+")


def page(outcomes):
    """From each model's outcome, its kinds of layer or the cause, and whether it takes images."""
    rows = defaultdict(lambda: defaultdict(list))
    for name, (outcome, cause, takes_images) in sorted(outcomes.items()):
        cause = "transformers itself cannot run the shrunk model" if outcome == "stock fails" else cause
        listed = f"**`{short(name)}`**" if takes_images else f"`{short(name)}`"
        rows[outcome][re.sub(r"layer \d+", "a layer", cause)].append(listed)
    tables = {
        outcome: "\n".join(f"| {cause} | {', '.join(names)} |" for cause, names in sorted(by_cause.items()))
        for outcome, by_cause in rows.items()
    }
    counts = Counter(outcome for outcome, _, _ in outcomes.values())
    return _PAGE.format(version=transformers.__version__, counts=counts, tables=tables)


def outcomes_in(text):
    """By short name."""
    sections = zip(["equal", "refused", "stock fails"], text.split("\n## ")[1:], strict=True)
    return {name: outcome for outcome, section in sections for name in re.findall(r"`([\w+]+)`", section)}
