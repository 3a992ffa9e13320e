"""`hf.logprobs` gives stock's values and gradients, and computes each shared token once."""

import peft
import pytest
import torch
from cascadekv import PerformanceWarning, hf
from cascadekv.hf import _logprobs
from support import models, training
from support.training import check_gradients, gradients, stock_logprobs, weighted_loss
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

pytestmark = [pytest.mark.default_kernels, pytest.mark.filterwarnings("error:.*runs without sharing")]

UNSHARED = {"llama4_text", "qwen3_5_text", "qwen3_next", "lfm2", "nemotron_h", "granitemoehybrid"}


def check(model, **options):
    expected = stock_logprobs(model, *training.samples(), **options)
    right = gradients(model, weighted_loss(expected))
    actual = hf.logprobs(model, *training.samples(), **options)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)
    check_gradients(gradients(model, weighted_loss(actual)), right)


@pytest.mark.parametrize("family", sorted({*models.FAMILIES, *models.UNUSUAL} - UNSHARED))
def test_each_family(device, family):
    check(models.build(family, device), temperature=0.7)


@pytest.mark.parametrize("family", ["llama4_text", "lfm2", "qwen3_5_text"])
def test_a_family_that_cannot_share_runs_its_rows_apart(device, family):
    with pytest.warns(PerformanceWarning, match="runs without sharing: .*(recurrent|column)"):
        check(models.build(family, device))


def test_each_distinct_token_is_computed_once(device):
    model = models.build("llama", device)
    sizes = training.count_tokens(model)
    with torch.no_grad():
        scores = hf.logprobs(model, *training.samples())
    assert sizes == [14 + 9 + 3 + 1 + 5 + 12 + 3 + 4]
    assert [len(one) for one in scores] == [6, 13, 1, 6, 4, 0, 5]
    assert not scores[0].requires_grad


def test_the_logits_exist_for_a_few_tokens_at_a_time(device, monkeypatch):
    monkeypatch.setattr(_logprobs, "_CHUNK_LOGITS", 8 * models.VOCABULARY)
    model = models.build("gemma2", device, final_logit_softcapping=1.0)
    check(model)
    rows, saved = [], []
    model.lm_head.register_forward_hook(lambda _, hidden, logits: rows.append(logits.shape[1]))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        hf.logprobs(model, *training.samples())
    assert max(rows) == 8
    assert all(shape[-2] == 1 for shape in saved if shape[-1:] == (models.VOCABULARY,) and shape[-2] != 64)


@pytest.mark.parametrize("way", ["reentrant", "plain", "wrapper"])
def test_gradient_checkpointing(device, way):
    model = models.build("gemma2", device).train()
    if way == "wrapper":
        model.model.layers[1] = checkpoint_wrapper(model.model.layers[1])
    else:
        model.gradient_checkpointing_enable({"use_reentrant": way == "reentrant"})
    attributes = [dict(vars(module)) for module in model.modules()]
    check(model)
    assert [dict(vars(module)) for module in model.modules()] == attributes


def test_lora_and_compiled_wrappers(device):
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["q_proj", "lm_head"], init_lora_weights=False
    )
    model = peft.get_peft_model(models.build("llama", device), config)
    check(model)
    wrapped = hf.logprobs(torch.compile(model, backend="eager"), *training.samples())
    torch.testing.assert_close(wrapped, hf.logprobs(model, *training.samples()))


def test_autocast(device):
    model = models.build("llama", device)
    right = gradients(model, weighted_loss(stock_logprobs(model, *training.samples())))
    with torch.autocast(device, torch.bfloat16):
        scores = hf.logprobs(model, *training.samples())
    assert scores[0].dtype == torch.float32
    check_gradients(gradients(model, weighted_loss(scores)), right, tolerance=0.05)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("gpt2", {}, "dropout of transformer.drop"),
        ("llama", {"attention_dropout": 0.5}, "attention dropout"),
        ("phimoe", {"input_jitter_noise": 0.5}, "random numbers"),
    ],
)
def test_rows_do_not_share_random_numbers(device, family, changes, cause):
    model = models.build(family, device, **changes).train()
    with pytest.warns(PerformanceWarning, match=cause):
        first, second = hf.logprobs(model, [[1, 2, 3]] * 2, [[4, 5]] * 2)
    assert not torch.allclose(first, second)


def test_input_as_users_pass_it(device):
    model, (prompts, completions) = models.shared("llama", device), training.samples()
    expected = hf.logprobs(model, prompts, completions)
    actual = hf.logprobs(model, models.left_padded(prompts, device), models.as_lists(completions))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert hf.logprobs(model, [], []) == []
    assert hf.logprobs(model, [[1]], [[]])[0].shape == (0,)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (([[1]], [[2], [3]]), {}, "there are 2 completions, expected one for each of 1 prompts"),
        (([[1], []], [[2], [3]]), {}, r"prompts\[1\] is empty"),
        (([[1]], [[97]]), {}, r"completions\[0\] holds 97"),
        (([[1]], [[2]]), {"temperature": 0}, "temperature is 0"),
    ],
)
def test_refusals(arguments, options, message):
    with pytest.raises(ValueError, match=f"hf.logprobs: {message}"):
        hf.logprobs(models.shared("llama"), *arguments, **options)
