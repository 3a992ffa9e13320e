"""Decode steps that replay graphs compute what eager steps do, whatever happens to the model."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cascadekv import PerformanceWarning, hf
from cascadekv.hf import _capture, _decoding, _graphs
from support import models
from support.models import (
    LOGITS,
    alone,
    as_lists,
    check_against_eager,
    check_logits,
    forest,
    left_padded,
    tokens,
)
from transformers.models.llama import modeling_llama

pytestmark = pytest.mark.default_kernels

TEXT = tokens(37, 1)


def check_sampler(sampler, model, steps=6):
    ((completion,),) = sampler.sample([TEXT], max_new_tokens=steps, temperature=0)
    stock = model.generate(**left_padded([TEXT], model.device), max_new_tokens=steps, **LOGITS)
    assert completion.tokens == stock.sequences[0, len(TEXT) :].tolist()
    logprobs = torch.cat(stock.logits).log_softmax(-1).amax(-1)
    assert completion.logprobs == pytest.approx(logprobs.tolist(), abs=1e-4)


def small_sampler(model, **options):
    return hf.Sampler(model, max_cache_bytes=1 << 20, **options)


@pytest.mark.parametrize("num_beams", [1, 3])
@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3"])
def test_generate_captures_once_and_replays(device, graphs, family, num_beams):
    inputs = left_padded(forest(), device)
    check_against_eager(models.shared(family, device), inputs, max_new_tokens=20, num_beams=num_beams)
    assert graphs.captures == 1
    assert graphs.replays >= 19


def test_a_short_call_is_not_captured(device, graphs):
    check_against_eager(models.shared("llama", device), left_padded(forest(), device), max_new_tokens=4)
    assert graphs.captures == 0


def test_a_document_replays_and_keeps_nothing(device, graphs):
    model, questions = models.shared("llama", device), [tokens(3, 2), tokens(20, 3)]
    document = hf.prefill(model, TEXT)
    expected = [alone(model, torch.cat([TEXT, one]), max_new_tokens=12)[0].tolist() for one in questions]
    for _ in range(2):
        assert as_lists(document.generate(questions, max_new_tokens=12)) == expected
    assert graphs.replays >= 18
    assert document._store.pages_used == 3


def test_a_document_keeps_no_room_for_tokens_that_never_came(device, graphs):
    document = hf.prefill(models.shared("llama", device), tokens(12 * 16, 0))
    document.generate([[1]] * 8, max_new_tokens=256, eos_token_id=list(range(models.VOCABULARY)))
    assert document._store.pages_allocated <= 5 * 12


@pytest.mark.parametrize(
    "limit", [(_decoding, "_TOKENS_AHEAD"), (_graphs, "_SPARE_PAGES")], ids=["pool", "plan"]
)
def test_outgrown_room_is_captured_again(device, graphs, monkeypatch, limit):
    monkeypatch.setattr(*limit, 0)
    inputs = left_padded([tokens(3, 0), tokens(2, 1)], device)
    check_against_eager(models.shared("llama", device), inputs, max_new_tokens=120)
    assert 1 < graphs.captures < 6


def test_rows_that_have_ended_leave_the_batch(device):
    model, inputs, sizes = models.build("llama", device), left_padded(forest(), device), []
    ends = model.generate(**inputs, max_new_tokens=3)[:2, -1].tolist()
    expected = model.generate(**inputs, max_new_tokens=7, eos_token_id=ends)
    check_against_eager(model, inputs, max_new_tokens=7, eos_token_id=ends)  # Their logits are asked for.
    model.lm_head.register_forward_hook(lambda _, states, logits: sizes.append(len(logits)))
    assert torch.equal(hf.generate(model, **inputs, max_new_tokens=7, eos_token_id=ends), expected)
    has_ended = torch.isin(expected[:, -7:-1].cpu(), torch.tensor(ends)).cumsum(1) > 0
    assert sizes[-7:] == [7, *(~has_ended).sum(0).tolist()]
    assert sizes[-1] < 7


def test_a_step_is_loaded_during_the_one_before(device, graphs, monkeypatch):
    model, inputs, waiting = models.shared("llama", device), left_padded(forest(), device), []
    decode = _graphs.Graphs.decode

    def watched(self, *arguments):
        waiting.append(len(self.rows_ahead))
        return decode(self, *arguments)

    monkeypatch.setattr(_graphs.Graphs, "decode", watched)
    check_against_eager(model, inputs, max_new_tokens=9)
    assert waiting[:4] == [0, 0, 7, 7]


def test_seeded_samples_are_stocks_as_the_batch_shrinks(device, graphs):
    model, inputs = models.shared("llama", device), left_padded(forest(), device)
    options = {"do_sample": True, "num_return_sequences": 4, "max_new_tokens": 80, "eos_token_id": [5, 6, 7]}
    torch.manual_seed(1)
    expected = model.generate(**inputs, **options)
    torch.manual_seed(1)
    assert torch.equal(hf.generate(model, **inputs, **options), expected)
    assert graphs.replays > 30


@pytest.mark.parametrize("scales", [{}, {"k_scale": 0.03, "v_scale": 0.02}], ids=["fitted", "given"])
def test_float8_replays_once_its_scales_are_fixed(device, graphs, monkeypatch, scales):
    model, inputs = models.shared("llama", device), left_padded([tokens(55, 0)], device)
    options = {**inputs, **models.forced(inputs, 20), **LOGITS, **scales, "kv_dtype": "float8_e4m3fn"}
    replayed = hf.generate(model, **options)
    assert graphs.replays == (19 if scales else 9)
    monkeypatch.setattr(_capture, "recorder_for", lambda _: None)
    eager = hf.generate(model, **options)
    torch.testing.assert_close(torch.stack(replayed.logits), torch.stack(eager.logits), rtol=0, atol=1e-2)


def replace_weight(model, monkeypatch):
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.flip(0))


def replace_data(model, monkeypatch):
    model.lm_head.weight.data = model.lm_head.weight.flip(0)


def replace_module(model, monkeypatch):
    model.model.layers[-1].mlp.act_fn = torch.nn.Tanh()


def set_attribute(model, monkeypatch):
    model.model.norm.variance_epsilon = 0.5


def patch_class(model, monkeypatch):
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: x)


def patch_global(model, monkeypatch):
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda q, k, *_: (q, k))


def add_hook(model, monkeypatch):
    model.model.norm.register_forward_hook(lambda _, states, out: -out)


CHANGES = [replace_weight, replace_data, replace_module, set_attribute, patch_class, patch_global, add_hook]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.filterwarnings("ignore:.*has a forward hook")
def test_a_change_between_two_calls_is_seen(device, graphs, monkeypatch, change):
    model = models.build("llama", device)
    sampler = small_sampler(model)
    check_sampler(sampler, model)
    model.model.embed_tokens.weight.data.mul_(1.1)  # Alone, this would keep the graphs.
    change(model, monkeypatch)
    check_sampler(sampler, model)
    assert graphs.captures == (1 if change is add_hook else 2)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.filterwarnings("ignore:.*has a forward hook")
def test_a_change_between_two_steps_is_seen(device, graphs, change):
    def run(generate):
        model = models.build("llama", device)
        with pytest.MonkeyPatch.context() as monkeypatch:

            def at_step_five(input_ids, scores):
                if input_ids.shape[1] == len(TEXT) + 5:
                    change(model, monkeypatch)
                return scores

            inputs = left_padded([TEXT], device)
            return generate(model, **inputs, **LOGITS, max_new_tokens=10, logits_processor=[at_step_five])

    check_logits(run(hf.generate), run(lambda model, **options: model.generate(**options)))
    assert graphs.replays >= 5


def test_weights_that_are_trained_need_no_new_capture(device, graphs):
    model = models.build("llama", device)
    sampler, optimizer = small_sampler(model), torch.optim.AdamW(model.parameters(), 0.02, fused=True)
    for _ in range(3):
        check_sampler(sampler, model.eval())
        model.train()(TEXT[None].to(device), labels=TEXT[None].to(device)).loss.backward()
        optimizer.step()
    assert graphs.captures == 1


def test_adapters_may_be_switched(device, graphs):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["v_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(models.build("llama", device), config).eval()
    sampler = small_sampler(model)
    check_sampler(sampler, model)
    with model.disable_adapter():
        check_sampler(sampler, model)
    check_sampler(sampler, model)
    assert graphs.captures == 3


class Waits(torch.nn.Module):
    def forward(self, x):
        return x * (1 + (x.abs().sum().item() > 0))


class CountsCalls(torch.nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda model: add_hook(model, None), "model.norm has a forward hook"),
        (lambda model: setattr(model.model.norm, "forward", torch.tanh), "model.norm has a replaced forward"),
        (lambda model: setattr(model.model, "norm", Waits()), "cannot be captured"),
        (lambda model: setattr(model.model, "norm", CountsCalls()), "attributes change from step to step"),
    ],
    ids=["hook", "forward", "wait", "counter"],
)
def test_a_model_that_cannot_be_captured_runs_eagerly_and_says_why_once(device, graphs, change, cause):
    model = models.build("llama", device)
    change(model)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        check_against_eager(model, left_padded(forest(), device), max_new_tokens=10)
        check_sampler(small_sampler(model), model, 10)
    (message,) = (str(one.message) for one in said if one.category is PerformanceWarning)
    assert message.startswith("hf.generate: LlamaForCausalLM runs without CUDA graphs: ")
    assert cause in message
    assert graphs.replays == 0
    check_against_eager(models.shared("llama", device), left_padded(forest(), device), max_new_tokens=10)
    assert graphs.captures == 1


def test_the_hooks_that_transformers_leaves_behind_do_not_prevent_a_capture(device, graphs):
    model, inputs = models.build("llama", device), left_padded(forest(), device)
    model.enable_input_require_grads()
    model(**inputs, output_hidden_states=True)
    assert model.model.embed_tokens._forward_hooks
    assert model.model.layers[0]._forward_hooks
    check_against_eager(model, inputs, max_new_tokens=10)
    assert graphs.captures == 1


def test_generate_does_not_capture_beside_other_threads(device, graphs):
    model, inputs = models.build("llama", device), left_padded(forest(), device)
    with ThreadPoolExecutor(1) as pool, pytest.warns(PerformanceWarning, match="other threads"):
        pool.submit(check_against_eager, model, inputs, max_new_tokens=10).result()
    assert graphs.captures == 0


def test_a_pools_worker_counts_only_while_it_has_a_task(device, graphs):
    model, inputs, gate = models.build("llama", device), left_padded(forest(), device), threading.Lock()
    with ThreadPoolExecutor(1) as pool:
        with gate:
            task = pool.submit(gate.acquire)
            with pytest.warns(PerformanceWarning, match="other threads"):
                hf.generate(model, **inputs, max_new_tokens=10)
        assert task.result()
        assert graphs.captures == 0
        check_against_eager(models.build("llama", device), inputs, max_new_tokens=10)
    assert graphs.captures == 1


@pytest.mark.only_on("cuda")
@pytest.mark.parametrize(
    "spoil",
    [lambda x: x.item(), torch.rand_like, lambda x: torch.cuda.current_stream().query(), lambda x: 1 / 0],
    ids=["wait", "random", "query", "exception"],
)
def test_a_failed_capture_leaves_torch_usable(device, spoil):
    x = torch.ones(1, device=device)
    recorder, state = _capture.Recorder(x.device), torch.cuda.get_rng_state()
    with pytest.raises((RuntimeError, ZeroDivisionError)):
        recorder.record(lambda: spoil(x + 1))
    assert torch.equal(torch.cuda.get_rng_state(), state)
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert 0 <= torch.rand(1, device=device).item() < 1
    large = torch.empty(1 << 28, dtype=torch.uint8, device=device)
    reserved = torch.cuda.memory_reserved()
    del large
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved - (1 << 28)
    replay = recorder.record(lambda: x + 1)
    x.fill_(5)
    assert replay().item() == 6


@pytest.mark.only_on("cuda")
def test_replays_follow_page_copies_on_another_stream(device, graphs):
    model, inputs = models.shared("llama", device), left_padded(forest(), device)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        check_against_eager(model, inputs, max_new_tokens=20, num_beams=3)
        check_sampler(small_sampler(model), model)
    assert graphs.captures == 2


@pytest.mark.only_on("cuda")
def test_a_replay_under_autocast_sees_updated_weights(device, graphs):
    model = models.build("llama", device)
    sampler = small_sampler(model)
    for _ in range(2):
        with torch.autocast(device, torch.float16):
            ((ours,),) = sampler.sample([TEXT], max_new_tokens=6, temperature=0)
        logits = model(torch.tensor([TEXT.tolist() + ours.tokens[:-1]], device=device)).logits[0, -6:]
        assert ours.logprobs == pytest.approx(
            logits.log_softmax(-1)[range(6), ours.tokens].tolist(), abs=0.03
        )
        model.lm_head.weight.data.neg_()
    assert graphs.captures == 1


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.filterwarnings("error::cascadekv.PerformanceWarning")
def test_compiled_layers_are_replayed_and_follow_the_model(device, graphs, monkeypatch, family):
    model = models.build(family, device)
    model(**left_padded(forest(), device), output_hidden_states=True)  # This leaves hooks on the layers.
    sampler, compiled = small_sampler(model, compile=True), torch._dynamo.utils.counters["stats"]
    before = compiled["unique_graphs"]
    if device == "cpu":  # A trace cannot look into compiled code.
        monkeypatch.setattr(_capture, "recorder_for", lambda _: None)
    check_sampler(sampler, model)
    count = compiled["unique_graphs"]
    assert count > before
    model.model.layers[0].mlp.up_proj.weight.data.neg_()
    check_sampler(sampler, model)
    assert graphs.captures == (device == "cuda")
    replace_weight(model, None)
    sampler.release()
    check_sampler(sampler, model)
    assert compiled["unique_graphs"] == count
    assert model.config._attn_implementation == "eager"


class Breaks(torch.nn.Module):
    def forward(self, x):
        torch._dynamo.graph_break()
        return x


def test_layers_that_cannot_be_compiled_run_as_they_are(device):
    model = models.build("llama", device)
    model.model.layers[0].mlp.act_fn = Breaks()
    sampler = small_sampler(model, compile=True)
    with pytest.warns(PerformanceWarning, match="runs without compilation"):
        check_sampler(sampler, model)
    with warnings.catch_warnings():
        warnings.simplefilter("error", PerformanceWarning)
        check_sampler(sampler, model)
