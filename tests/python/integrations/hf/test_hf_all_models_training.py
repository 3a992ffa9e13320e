"""Every model of the installed transformers that `hf` accepts gives stock's logits and scores in training.

A fixed sample runs by default. `make test-models` sets CASCADEKV_TEST_ALL_MODELS=1, which runs them all.
"""

import os
import warnings

import pytest
import torch
from cascadekv import PerformanceWarning, hf
from support import shrinking, training

pytestmark = pytest.mark.default_kernels

#: These must share, so that running every model as before cannot pass.
SHARING = ["Cohere2ForCausalLM", "GraniteForCausalLM", "LlavaForConditionalGeneration", "Qwen3MoeForCausalLM"]
SAMPLE = [*SHARING, "RobertaForCausalLM"]
RUNS_ALL = os.environ.get("CASCADEKV_TEST_ALL_MODELS") == "1"


def stock_results(name, device):
    """The first shrunk version that stock can run, its logits for two batches, and its scores."""
    for head_dim in (16, None):
        try:
            model = shrinking.build(name, shrinking.shrunk_config(name, head_dim), device)
            scores = training.stock_logprobs(model, *training.samples())
            return model, [logits_of(model, pads_left) for pads_left in (False, True)], scores
        except Exception:
            continue
    pytest.skip(f"transformers cannot run a shrunk {name}")


def logits_of(model, pads_left):
    batch = training.padded_batch(model.device, pads_left)
    del batch["labels"]
    return model(**batch, use_cache=False).logits[batch["attention_mask"].bool()].clamp(-1e4, 1e4)


def is_close(actual, expected):
    return (actual - expected).norm() <= 1e-4 * expected.norm()


@pytest.mark.parametrize("name", shrinking.NAMES if RUNS_ALL else SAMPLE)
@torch.no_grad()
def test_a_model_equals_stock_or_is_refused(device, name):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model, logits, scores = stock_results(name, device)
        try:
            actual = hf.logprobs(model, *training.samples())
            hf.enable(model)
        except ValueError as error:
            causes = [str(error)]
            assert f"{name} is not supported" in causes[0]
        else:
            assert is_close(*(torch.cat(one).clamp(min=-1e4) for one in (actual, scores)))
            assert all(
                is_close(logits_of(model, pads_left), logits[pads_left]) for pads_left in (False, True)
            )
            causes = [str(one.message) for one in caught if one.category is PerformanceWarning]
    print(f"\n{name}: {causes[0] if causes else 'shares'}", end=" ")
    assert not (causes and name in SHARING)
