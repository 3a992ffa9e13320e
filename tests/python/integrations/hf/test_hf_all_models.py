"""Every model of the installed transformers equals its stock generation, or is refused by name.

A fixed sample runs by default. `make test-models` sets CASCADEKV_TEST_ALL_MODELS=1, which runs them all
and writes docs/models.md.
"""

import os
import re
from pathlib import Path

import pytest
import torch
from cascadekv import hf
from cascadekv.hf import _layout, _model
from support import model_table, shrinking
from support.models import forest, left_padded, tokens

pytestmark = [pytest.mark.default_kernels, pytest.mark.filterwarnings("ignore")]

OPTIONS = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
#: The sample, with the outcome that each model must have, so that refusing everything cannot pass.
SAMPLE = {
    "Cohere2ForCausalLM": "equal",
    "Exaone4_5_ForConditionalGeneration": "equal",
    "Gemma3ForConditionalGeneration": "equal",
    "Gemma4UnifiedForConditionalGeneration": "equal",
    "Glm4vForConditionalGeneration": "equal",
    "GPTNeoXForCausalLM": "equal",
    "LlavaForConditionalGeneration": "equal",
    "Ministral3ForCausalLM": "equal",
    "Phi3ForCausalLM": "equal",
    "Qwen2_5_VLForConditionalGeneration": "equal",
    "Qwen3MoeForCausalLM": "equal",
    "RobertaForCausalLM": "equal",
    "DeepseekV32ForCausalLM": "refused",
    "JambaForCausalLM": "refused",
    "JetMoeForCausalLM": "refused",
    "MiniMaxForCausalLM": "refused",
    "OPTForCausalLM": "refused",
    "PaliGemmaForConditionalGeneration": "refused",
    "RecurrentGemmaForCausalLM": "refused",
}
PAGE = Path(__file__).parents[4] / "docs" / "models.md"
RUNS_ALL = os.environ.get("CASCADEKV_TEST_ALL_MODELS") == "1"


class Refused(Exception):
    pass


class StockFails(Exception):
    pass


def ours(model, inputs):
    try:
        return hf.generate(model, **inputs, **OPTIONS)
    except ValueError as error:
        if cause := re.fullmatch(f"hf.generate: {type(model).__name__} is not supported: (.+)", str(error)):
            raise Refused(cause[1]) from error
        raise


def tiny_model(name, device):
    """A version that stock generation can run. Without one, a refusal that needs no weights will do."""
    inputs, failures = left_padded([tokens(5, 0), tokens(3, 1)], device), []
    for head_dim in (16, None):
        try:
            model = shrinking.build(name, shrinking.shrunk_config(name, head_dim), device)
            model.generate(**inputs, max_new_tokens=2)
        except Exception as error:
            failures.append(error)
        else:
            return model
    try:
        ours(shrinking.without_weights(name, shrinking.default_config(name)), inputs)
    except Refused as cause:
        if "weights are on meta" not in str(cause):
            raise
    except Exception as error:
        failures.append(error)
    raise StockFails(" ".join(f"{type(failures[0]).__name__}: {failures[0]}".split())[:160])


def attributes(model):
    return [{name: id(value) for name, value in vars(module).items()} for module in model.modules()]


def check_equal(actual, expected):
    assert torch.equal(actual.sequences, expected.sequences)
    actual, expected = (torch.stack(result.logits).double() for result in (actual, expected))
    is_finite = expected.abs() < 1e30  # Some models ban tokens in their forward.
    assert torch.equal(actual[~is_finite], expected[~is_finite])
    assert (actual - expected)[is_finite].norm() <= 1e-4 * expected[is_finite].norm()


def compare(model, device):
    rows = forest()
    three, two = left_padded(rows[1:4], device), left_padded([rows[5], rows[6]], device)
    expected = model.generate(**three, **OPTIONS)
    before = attributes(model)
    check_equal(ours(model, three), expected)
    after_three = ours(model, two)
    assert attributes(model) == before
    check_equal(after_three, model.generate(**two, **OPTIONS))
    check_equal(ours(model, three), expected)
    answers = hf.prefill(model, rows[2][:37]).generate([rows[2][37:], rows[3][37:]], max_new_tokens=4)
    assert torch.equal(torch.stack(answers), expected.sequences[1:, -4:])
    sampler = hf.Sampler(model, max_cache_bytes=1 << 24)
    groups = sampler.sample(three, max_new_tokens=4, temperature=0, stop_token_ids=[])
    assert [one.tokens for (one,) in groups] == expected.sequences[:, -4:].tolist()


def compare_with_images(model):
    """Whether it takes them. Those that it does not take, it must refuse."""
    if (inputs := shrinking.image_inputs(model)) is None:
        return False
    try:
        check_equal(ours(model, inputs), model.generate(**inputs, **OPTIONS))
    except Refused:
        return False
    return True


def kinds_of_layer(model):
    layout = _layout.layout_of(_model.Model("", model))
    kinds = {
        "recurrent or convolution": layout.states,
        "latent": any(pages.is_latent for pages in layout.groups),
        "chunked": layout.has_chunks,
        "sharing keys": layout.shares_keys,
        "differing in shape": len({pages[:3] for pages in layout.groups}) > 1,
    }
    return ", ".join(kind for kind, has in kinds.items() if has) or "full or sliding attention"


@pytest.fixture(scope="module")
def outcomes():
    """By model, for the page that a whole run writes."""
    found = {}
    yield found
    if len(found) == len(shrinking.NAMES):
        failures = sum(outcome == "stock fails" for outcome, _, _ in found.values())
        assert failures <= len(found) // 10, "support/shrinking.py needs more rules"
        PAGE.write_text(model_table.page(found))


def test_the_docs_table_agrees_with_the_sample():
    listed = model_table.outcomes_in(PAGE.read_text())
    assert {name: listed[model_table.short(name)] for name in SAMPLE} == SAMPLE


@pytest.mark.parametrize("name", shrinking.NAMES if RUNS_ALL else SAMPLE)
def test_a_model_equals_stock_or_is_refused(device, name, outcomes):
    takes_images = False
    try:
        compare(model := tiny_model(name, device), device)
        outcome, cause, takes_images = "equal", kinds_of_layer(model), compare_with_images(model)
    except Refused as error:
        outcome, cause = "refused", str(error)
    except StockFails as error:
        outcome, cause = "stock fails", str(error)
    outcomes[name] = outcome, cause, takes_images
    print(f"\n{name}: {outcome} {cause}", end=" ")
    assert outcome == SAMPLE.get(name, outcome), cause
    if outcome == "stock fails":
        pytest.skip(f"transformers cannot run a shrunk {name}: {cause}")
