"""After `hf.enable`, `model(...)` returns what stock returns, and computes a common beginning once."""

import copy
import functools
import inspect
import pickle

import peft
import pytest
import torch
from cascadekv import PerformanceWarning, hf
from support import models, training
from support.training import check_gradients, gradients, padded_batch

pytestmark = [pytest.mark.default_kernels, pytest.mark.filterwarnings("error:.*runs without cascadekv")]

close = functools.partial(torch.testing.assert_close, rtol=0, atol=1e-4)


def check(model, batch, is_shared=True, **options):
    """Returns stock's output and ours."""
    torch.manual_seed(0)
    expected = model(**batch, **options)
    right = gradients(model, expected.loss)
    sizes = training.count_tokens(model)
    torch.manual_seed(0)
    actual = hf.enable(model)(**batch, **options)
    is_token = batch["attention_mask"].bool()
    assert (sizes[-1] < is_token.sum()) == is_shared
    assert list(actual) == list(expected)
    close(actual.loss, expected.loss)
    close(actual.logits[is_token], expected.logits[is_token])
    check_gradients(gradients(model, actual.loss), right)
    return expected, actual


@pytest.mark.parametrize("family", [*models.FAMILIES, "gemma4_text", "gemma3n_text", "deepseek_v3"])
def test_each_family_and_its_cache(device, family):
    model, batch = models.build(family, device), padded_batch(device, pads_left=family != "gpt2")
    outputs = check(model, batch)
    mask = torch.nn.functional.pad(batch["attention_mask"], (0, 1), value=1)
    name = "cache" if "cache" in outputs[0] else "past_key_values"
    with torch.no_grad():
        close(*(model(mask[:, -1:], attention_mask=mask, **{name: one[name]}).logits for one in outputs))


def test_hidden_states_and_the_routers_loss(device):
    model, batch = models.build("qwen2_moe", device, router_aux_loss_coef=1.0), padded_batch(device)
    expected, actual = check(model, batch, output_hidden_states=True, output_router_logits=True)
    close(actual.aux_loss, expected.aux_loss)
    is_token = batch["attention_mask"].bool()
    close(*(torch.stack(one.hidden_states)[:, is_token] for one in (actual, expected)))


def test_given_positions_let_rows_with_other_padding_share(device):
    model, batch = models.build("gpt2", device), padded_batch(device)
    batch["attention_mask"][:, 18] = 0
    sizes = training.count_tokens(model)
    check(model, batch, position_ids=(batch["attention_mask"].cumsum(1) - 1).clamp(min=0))
    assert sizes[-1] < 66


def test_checkpointing_lora_and_a_trainers_arguments(device):
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], init_lora_weights=False
    )
    model = peft.get_peft_model(models.build("mistral", device), config).train()
    model.gradient_checkpointing_enable()
    check(model, padded_batch(device), num_items_in_batch=torch.tensor(7, device=device))


def test_the_backbone_alone_with_positional_arguments(device):
    model, batch = models.build("llama", device), padded_batch(device)
    call = functools.partial(model.model.__call__, batch["input_ids"].int(), batch["attention_mask"].bool())
    expected, sizes = call(return_dict=False), training.count_tokens(hf.enable(model))
    actual, is_token = call(return_dict=False), batch["attention_mask"].bool()
    assert (type(actual), len(actual)) == (tuple, len(expected))
    close(actual[0][is_token], expected[0][is_token])
    assert sizes[-1] < is_token.sum()


def test_rows_with_nothing_in_common_run_as_before(device):
    ids = torch.stack([models.tokens(20, seed) for seed in range(3)]).to(device)
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}
    expected, actual = check(models.build("llama", device), batch, is_shared=False)
    assert torch.equal(actual.logits, expected.logits)


def with_hole(batch):
    batch["attention_mask"][:, 18] = 0
    return {"position_ids": torch.arange(40, device=batch["labels"].device)[None]}


@pytest.mark.parametrize(
    ("family", "changes", "change_batch", "cause"),
    [
        ("llama", {"attention_dropout": 0.5}, None, "attention dropout"),
        ("phimoe", {"input_jitter_noise": 0.5}, None, "random numbers"),
        ("lfm2", {}, None, "recurrent or convolution"),
        ("gpt2", {}, None, "padding before a row's tokens, and no position_ids"),
        ("mistral", {}, with_hole, "sliding window would count the padding"),
        (
            "llama",
            {},
            lambda batch: batch.update(labels=batch["input_ids"]),
            "labels score the logits of padding",
        ),
        ("llama", {}, lambda batch: {"output_attentions": True}, "it is given output_attentions"),
    ],
)
def test_what_sharing_would_change_runs_as_before(device, family, changes, change_batch, cause):
    model, batch = models.build(family, device, **changes).train(), padded_batch(device)
    options = change_batch(batch) if change_batch else None
    with pytest.warns(PerformanceWarning, match=cause):
        expected, actual = check(model, batch, is_shared=False, **options or {})
    assert torch.equal(actual.logits, expected.logits)
    model(**batch, **options or {})  # A second warning would be an error.


def test_texts_that_are_packed_into_a_row_stay_apart(device):
    model, ids = models.build("llama", device), models.tokens(12, 0).to(device).repeat(2, 1)
    inputs = {"input_ids": ids, "position_ids": torch.arange(12, device=device)[None] % 6, "use_cache": False}
    expected = model(**inputs).logits
    with pytest.warns(PerformanceWarning, match="pack several texts"):
        assert torch.equal(hf.enable(model)(**inputs).logits, expected)


def test_a_compiled_model_runs_as_before():
    model, batch = models.build("llama"), padded_batch("cpu")
    expected = model(**batch).loss
    with pytest.warns(PerformanceWarning, match="torch.compile"):
        close(torch.compile(hf.enable(model), backend="eager", fullgraph=True)(**batch).loss, expected)


def test_a_copy_uses_its_own_weights_and_disable_leaves_no_trace():
    model, batch = models.build("llama"), padded_batch("cpu")
    model.forward = earlier = model.forward  # As accelerate and TRL replace it.
    before, signature = [dict(vars(module)) for module in model.modules()], inspect.signature(earlier)
    assert inspect.signature(hf.enable(model).forward) == signature
    twin = copy.deepcopy(model)
    twin.model.norm.weight.data.zero_()
    sizes = training.count_tokens(twin)
    assert not twin(**batch).logits.any()
    assert sizes[-1] < batch["attention_mask"].sum()
    close(pickle.loads(pickle.dumps(model))(**batch).loss, model(**batch).loss)
    assert [dict(vars(module)) for module in hf.disable(model).modules()] == before
