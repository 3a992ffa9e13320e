"""Layers that differ in shape, share keys, attend in chunks, cache a latent or keep a recurrent state."""

import functools
import inspect
import random
from contextlib import nullcontext

import pytest
import torch
import transformers
from cascadekv import PerformanceWarning, hf
from cascadekv.hf import _decoding, _prefill
from support import models
from support.caches import rounded
from support.models import LOGITS, alone, as_lists, check_against_eager, forest, left_padded, tokens

pytestmark = pytest.mark.default_kernels

TEXT = tokens(37, 1)
#: One family of each kind.
KINDS = ["gemma4_text", "llama4_text", "deepseek_v3", "lfm2", "granitemoehybrid"]


def small_sampler(model, **options):
    return hf.Sampler(model, **{"max_cache_bytes": 1 << 21, **options})


def check_greedy(sampler, model, prompts, steps, n=1, **options):
    """Against one stock pass over each prompt and its completion."""
    groups = sampler.sample(prompts, n, max_new_tokens=steps, temperature=0, **options)
    for prompt, group in zip(prompts, groups, strict=True):
        for completion in group:
            text = torch.tensor([[*map(int, prompt), *completion.tokens[:-1]]], device=model.device)
            with torch.no_grad():
                best = model(text).logits[0, len(prompt) - 1 :].log_softmax(-1).amax(-1)
            assert completion.logprobs == pytest.approx(best.tolist(), abs=1e-4)
    return [group[0].tokens for group in groups]


@pytest.fixture
def prefilled(monkeypatch):
    """The tokens of each prefilled node."""
    sizes = []

    def counted(trie, node, method=_prefill._Trie._tokens):
        sizes.append(node.end - node.start)
        return method(trie, node)

    monkeypatch.setattr(_prefill._Trie, "_tokens", counted)
    return sizes


@pytest.mark.parametrize("family", models.UNUSUAL)
@pytest.mark.filterwarnings("error::cascadekv.PerformanceWarning")
def test_a_forest_equals_eager_and_is_prefilled_once(device, graphs, prefilled, family):
    model, rows = models.build(family, device), forest()  # A shared one may have given its warning.
    # In transformers 5.17, Gemma 3n uploads a constant in every pass, which no graph can capture.
    uploads = device == "cuda" and "epsilon_tensor.to(" in inspect.getsource(type(model.base_model))
    with pytest.warns(PerformanceWarning, match="cannot be captured") if uploads else nullcontext():
        check_against_eager(model, left_padded(rows, device), max_new_tokens=9)
    assert sum(prefilled) == len({tuple(row[:end].tolist()) for row in rows for end in range(1, len(row))})
    assert (graphs.captures, graphs.replays) == ((0, 0) if uploads else (1, 8))


@pytest.mark.parametrize("family", models.UNUSUAL)
def test_documents_and_samplers(device, family):
    model, questions = models.shared(family, device), [tokens(3, 2), tokens(20, 3), tokens(0, 4)]
    prompts = [torch.cat([TEXT, one]) for one in questions]
    expected = check_greedy(small_sampler(model, max_rows=3), model, prompts, 4, n=2)
    document = hf.prefill(model, TEXT)
    for _ in range(2):
        assert as_lists(document.generate(questions, max_new_tokens=4)) == expected


@pytest.mark.parametrize("family", KINDS)
def test_beams_and_short_passes(device, family):
    inputs = left_padded(forest()[1:4], device)
    check_against_eager(models.shared(family, device), inputs, max_new_tokens=5, num_beams=3)
    stock = models.shared(family, device).generate(**inputs, **LOGITS, max_new_tokens=2)
    ours = hf.generate(
        models.shared(family, device), **inputs, **LOGITS, max_new_tokens=2, prefill_chunk_size=7
    )
    models.check_logits(ours, stock)


def test_states_follow_their_rows_as_the_batch_shrinks(device, graphs):
    model, inputs = models.shared("lfm2", device), left_padded(forest(), device)
    options = {"do_sample": True, "num_return_sequences": 3, "max_new_tokens": 50, "eos_token_id": [5, 6, 7]}
    torch.manual_seed(1)
    expected = model.generate(**inputs, **options)
    torch.manual_seed(1)
    assert torch.equal(hf.generate(model, **inputs, **options), expected)
    assert graphs.replays > 20


@pytest.mark.parametrize("family", ["gemma4_text", "llama4_text", "granitemoehybrid"])
def test_random_turns_in_a_small_cache(device, graphs, family):
    model, draw = models.shared(family, device), random.Random(0)
    sampler, texts = small_sampler(model, max_rows=4, max_cache_bytes=130_000), [TEXT.tolist()]
    for turn in range(5):
        starts = [text[: draw.choice([len(text), draw.randrange(len(text))])][:70] for text in texts]
        prompts = [draw.choice(starts) + tokens(draw.randint(1, 9), 10 * turn + i).tolist() for i in range(4)]
        limits = [draw.randint(1, 30) for _ in prompts]
        answers = check_greedy(sampler, model, prompts, limits, n=2, stop_token_ids=range(1, 9))
        texts += [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]


@pytest.mark.parametrize("stops", [False, True])
def test_a_later_turn_continues_from_the_state_of_a_completion(device, prefilled, stops):
    model = models.shared("granitemoehybrid", device)
    sampler, end = small_sampler(model), alone(model, TEXT, max_new_tokens=3)[0, -1:].tolist()
    (answer,) = check_greedy(sampler, model, [TEXT], 6, stop_token_ids=end if stops else [])
    prefilled.clear()
    check_greedy(sampler, model, [[*TEXT, *answer, *tokens(5, 9)], TEXT], 3)
    assert sum(prefilled) == (4 if stops else 5)


def test_waiting_prompts_start_from_the_state_where_earlier_ones_parted(device, prefilled):
    model = models.shared("granitemoehybrid", device)
    prompts = [torch.cat([TEXT, torch.tensor([first]), tokens(4, first)]) for first in range(1, 9)]
    check_greedy(small_sampler(model, max_rows=2), model, prompts, 3)
    assert sum(prefilled) == len(TEXT) + 4 * len(prompts)


def test_a_change_to_a_last_recurrent_layer_is_seen(device):
    model = models.build("nemotron_h", device)
    document = hf.prefill(model, TEXT)
    model.model.layers[-1].mixer.in_proj.register_forward_hook(lambda _, states, out: 1.1 * out)
    with pytest.raises(ValueError, match="keys and values changed"):
        document.generate([[1]], max_new_tokens=1)


def test_a_change_between_two_steps_advances_a_state_once(device, graphs):
    def run(generate):
        model = models.build("granitemoehybrid", device)

        def at_step_five(input_ids, scores):
            if input_ids.shape[1] == len(TEXT) + 5:
                model.model.norm.variance_epsilon = 0.5
            return scores

        inputs = left_padded([TEXT], device)
        return generate(model, **inputs, **LOGITS, max_new_tokens=10, logits_processor=[at_step_five])

    models.check_logits(run(hf.generate), run(lambda model, **options: model.generate(**options)))
    assert graphs.captures == 2


def test_a_layer_that_restarts_on_several_tokens_is_refused():
    model = models.build("granitemoehybrid")
    model.__class__ = type("Forgetful", (type(model),), {})

    def forget(mixer, arguments, options):
        cache = next(value for value in options.values() if hasattr(value, "layers"))
        if options["hidden_states"].shape[1] > 1 and cache.has_previous_state(0):
            cache.layers[0].recurrent_states[0].zero_()

    model.model.layers[0].mamba.register_forward_pre_hook(forget, with_kwargs=True)
    with pytest.raises(ValueError, match="layer 0 cannot continue from its state with several tokens"):
        hf.generate(model, TEXT[None])


def test_queries_that_are_scaled_by_position_count_each_rows_own_tokens(device, graphs):
    model, rows = models.build("llama4_text", device, floor_scale=4, attn_scale=1.0), forest()[1:4]
    ours = hf.generate(model, **left_padded(rows, device), **LOGITS, max_new_tokens=9)
    for index, row in enumerate(rows):
        stock = model.generate(**left_padded([row], device), **LOGITS, max_new_tokens=9)
        torch.testing.assert_close(
            torch.stack(ours.logits)[:, index], torch.cat(stock.logits), rtol=0, atol=1e-4
        )


def test_only_the_latent_and_each_shared_key_are_stored_once(device):
    def bytes_per_token(family):
        pool = hf.prefill(models.shared(family, device), TEXT)._store.pool()
        arrays = {array.data_ptr(): array for group in pool for layer in group for array in layer[1::-1]}
        return sum(array[0, 0].nbytes for array in arrays.values())

    assert bytes_per_token("deepseek_v3") == 2 * (32 + 8) * 4
    assert bytes_per_token("gemma4_text") == 2 * (2 * 16 + 32) * 4


def test_an_adapter_on_the_latents_expansion_is_applied(device):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["kv_b_proj"], init_lora_weights=False)
    model = peft.get_peft_model(models.build("deepseek_v3", device), config).eval()
    check_against_eager(model, left_padded(forest(), device), max_new_tokens=3)


def test_an_expansion_that_is_not_linear_is_refused():
    model = models.build("deepseek_v3")
    model.model.layers[1].self_attn.kv_b_proj.register_forward_hook(lambda _, states, out: out + 1)
    with pytest.raises(ValueError, match="keys and values of layer 1 are not linear in its latent"):
        hf.generate(model, TEXT[None])


@pytest.mark.parametrize("family", KINDS)
def test_bfloat16_and_autocast(device, family):
    hf.verify(models.build(family, device).bfloat16())
    with torch.autocast(device, torch.bfloat16):
        hf.verify(models.shared(family, device))


@pytest.mark.parametrize("family", ["mimo_v2_flash", "gemma4_text", "deepseek_v3", "lfm2"])
@pytest.mark.parametrize("is_fitted", [False, True])
def test_float8_matches_eager_attention_on_rounded_keys(device, graphs, monkeypatch, family, is_fitted):
    model, inputs = models.shared(family, device), left_padded(forest(), device)
    options = {**inputs, **LOGITS, **models.forced(inputs, 8)}
    # Fitted scales are powers of two as well, which all round alike.
    scales = (
        {} if is_fitted else dict.fromkeys(["k_scale", "v_scale"][: 2 - (family == "deepseek_v3")], 2**-5)
    )
    ours = torch.stack(hf.generate(model, **options, **scales, kv_dtype="float8_e4m3fn").logits)
    exact = torch.stack(model.generate(**options).logits)

    def rounding(cache, k, v, *others, update=transformers.DynamicCache.update, **named):
        return update(cache, rounded(k, 2**-5), rounded(v, 2**-5), *others, **named)

    monkeypatch.setattr(transformers.DynamicCache, "update", rounding)
    stock = torch.stack(model.generate(**options).logits)
    assert (ours - stock).norm() < 0.1 * (exact - stock).norm()


def test_each_group_of_layers_gets_its_own_rows_of_a_scale(device):
    model, float8 = models.shared("mimo_v2_flash", device), {"kv_dtype": "float8_e4m3fn", "v_scale": 1.0}
    pool = hf.prefill(model, TEXT, k_scale=[0.5, 0.25], **float8)._store.pool()
    assert [layer.k_scale.tolist() for (layer,) in pool] == [[0.5] * 4, [0.25] * 2]
    with pytest.raises(ValueError, match="k_scale has 3 rows, expected one for each of the 2 layers"):
        hf.prefill(model, TEXT, k_scale=torch.ones(3), **float8)
    with pytest.raises(ValueError, match="chunked attention cannot fit float8 scales"):
        hf.prefill(models.shared("llama4_text", device), TEXT, kv_dtype="float8_e4m3fn")


@pytest.mark.parametrize(("family", "cause"), [("gemma4_text", "share keys"), ("deepseek_v3", "latent")])
def test_layers_that_compiled_code_cannot_follow_run_as_they_are(device, family, cause):
    model = models.build(family, device)
    with pytest.warns(PerformanceWarning, match=f"runs without compilation: .*{cause}"):
        check_greedy(small_sampler(model, compile=True), model, [TEXT], 2)


@pytest.mark.filterwarnings("error::cascadekv.PerformanceWarning")
def test_the_attention_layers_of_a_hybrid_are_compiled(device, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    model, compiled = models.build("lfm2", device), torch._dynamo.utils.counters["stats"]
    before = compiled["unique_graphs"]
    check_greedy(small_sampler(model, compile=True), model, [TEXT], 3)
    assert compiled["unique_graphs"] > before


def test_a_windowed_layer_keeps_only_its_window_of_a_document(device):
    model, text = models.shared("gemma2", device), tokens(200, 0)
    document = hf.prefill(model, text)
    assert [cache.pages_used for cache in document._store.caches] == [2, 13]
    assert (
        as_lists(document.generate([[]], max_new_tokens=30)) == alone(model, text, max_new_tokens=30).tolist()
    )


def test_long_completions_hold_only_the_window_and_so_more_of_them_run(device, graphs):
    model = models.shared("mistral", device)
    page_bytes = 2 * 2 * 16 * 2 * 16 * 4
    sampler = small_sampler(model, max_cache_bytes=12 * page_bytes)  # One whole row would take 13 pages.
    check_greedy(sampler, model, [TEXT], 150, n=4)
    assert graphs.replays == 149


def test_a_sampler_gives_the_windowed_layers_less_memory_for_long_completions(device):
    model = models.shared("gemma2", device)
    sampler = small_sampler(model, max_cache_bytes=40 * 2 * 16 * 2 * 64 * 4)
    check_greedy(sampler, model, [TEXT], 4)
    assert sampler._kept.budget.pages == [20, 20]
    check_greedy(sampler, model, [TEXT[:5]], 100, n=4)
    assert sampler._kept.budget.pages == [10, 30]


def test_a_windowed_pool_stops_growing_while_generate_goes_on(device):
    model, sizes = models.shared("gemma2", device), []
    document = hf.prefill(model, TEXT)

    def note_sizes(input_ids, scores):
        sizes.append([cache.pages_allocated for cache in document._store.caches])
        return scores

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_decoding, "_TOKENS_AHEAD", 0)
        document.generate([[1], [2]], max_new_tokens=200, logits_processor=[note_sizes])
    assert sizes[-1][0] == sizes[50][0] < sizes[-1][1]
