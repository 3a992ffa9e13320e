"""`hf.Sampler` against stock generation, and against the model's own distribution."""

import gc
import random
import weakref

import numpy as np
import pytest
import torch
import transformers
from cascadekv import hf
from cascadekv.hf import _prefill, _runner
from support import models
from support.models import alone, forest, left_padded, tokens

pytestmark = pytest.mark.default_kernels

#: Of the tiny Llama in float32.
PAGE_BYTES = 2 * 2 * 16 * 2 * 16 * 4


def sampler_of(model, pages=512, **options):
    return hf.Sampler(model, max_cache_bytes=pages * PAGE_BYTES, **options)


def tokens_of(groups):
    return [[completion.tokens for completion in group] for group in groups]


def check_greedy(sampler, model, prompts, limits, n=1, stops=()):
    groups = sampler.sample(prompts, n, max_new_tokens=limits, temperature=0, stop_token_ids=stops)
    for prompt, limit, group in zip(prompts, np.broadcast_to(limits, len(prompts)), groups, strict=True):
        options = {"max_new_tokens": int(limit), "eos_token_id": list(stops) or None}
        expected = alone(model, torch.as_tensor(prompt), **options)[0].tolist()
        reason = "stop" if expected[-1] in stops else "length"
        assert [(one.tokens, one.finish_reason) for one in group] == [(expected, reason)] * n
    return groups


@pytest.fixture
def work(monkeypatch):
    """The tokens of each prefilled node and the rows of each decode step, in the samplers' own caches."""
    seen = {"prefill": [], "decode": []}

    def prefill(trie, node, method=_prefill._Trie._tokens):
        seen["prefill"].append(node.end - node.start)
        return method(trie, node)

    def decode(runner, sequences, ids, method=_runner.Runner.decode):
        if runner.store.pages_allocated > 4:  # Not the check of a new model.
            seen["decode"].append(len(ids))
        return method(runner, sequences, ids)

    monkeypatch.setattr(_prefill._Trie, "_tokens", prefill)
    monkeypatch.setattr(_runner.Runner, "decode", decode)
    return seen


@pytest.mark.filterwarnings("ignore:.*without CUDA graphs")  # Eager experts read their routing on the host.
@pytest.mark.parametrize("family", models.FAMILIES)
def test_greedy_tokens_are_stocks(device, family):
    model = models.shared(family, device)
    check_greedy(sampler_of(model), model, forest(), [14, 3, 9, 1, 20, 5, 14], n=2)


@pytest.mark.parametrize(("max_rows", "pages"), [(256, 512), (5, 512), (1, 512), (256, 12), (20, 30)])
def test_work_past_the_rows_or_the_memory_queues_and_completes(device, graphs, work, max_rows, pages):
    model = models.shared("llama", device)
    stops = alone(model, forest()[0], max_new_tokens=6)[0, -1:].tolist()
    sampler = sampler_of(model, pages, max_rows=max_rows)
    for _ in range(2):
        groups = check_greedy(sampler, model, forest(), [25, 3, 9, 1, 20, 5, 14], n=3, stops=stops)
    assert {group[0].finish_reason for group in groups} == {"stop", "length"}
    assert max(work["decode"]) <= max_rows
    assert graphs.replays > 0
    # A row that stops has run one more step.
    completions = [completion for group in groups for completion in group]
    assert sum(work["decode"]) <= 2 * sum(
        len(one.tokens) + (one.finish_reason == "stop") for one in completions
    )


def test_waiting_rows_join_while_others_run(device, work):
    model = models.shared("llama", device)
    check_greedy(sampler_of(model, max_rows=2), model, [tokens(9, seed) for seed in range(4)], [12, 4, 4, 4])
    assert work["decode"] == [2] * 12


def test_a_shared_prefix_counts_once_against_the_memory(device, work):
    model = models.shared("llama", device)
    prompts = [torch.cat([tokens(160, 0), tokens(3, seed)]) for seed in range(1, 9)]
    check_greedy(sampler_of(model, 10 + 8 * 3), model, prompts, 4)
    assert work["decode"] == [8] * 4


@pytest.mark.parametrize("seed", range(4))
def test_random_turns_in_a_small_cache(device, seed):
    model, draw = models.shared("llama", device), random.Random(seed)
    sampler, texts = sampler_of(model, draw.choice([12, 20, 40]), max_rows=draw.choice([3, 16])), [[1]]
    for _ in range(5):
        starts = [text[: draw.randint(1, 90)] for text in draw.choices(texts, k=6)]
        prompts = [
            start + tokens(draw.choice([0, 1, 15, 16, 30]), draw.randrange(3)).tolist() for start in starts
        ]
        groups = check_greedy(sampler, model, prompts, [draw.randint(1, 18) for _ in prompts], n=2)
        texts += [prompt + group[0].tokens for prompt, group in zip(prompts, groups, strict=True)]


def test_a_later_turn_computes_only_its_new_tokens_until_the_model_changes(device, work):
    model, prompt = models.build("llama", device), tokens(40, 0).tolist()
    sampler = sampler_of(model)
    ((first,),) = check_greedy(sampler, model, [prompt], 30)
    turn = [*prompt, *first.tokens, 5, 6, 7]
    check_greedy(sampler, model, [turn], 3)
    model.model.layers[0].self_attn.k_proj.weight.data.neg_()
    check_greedy(sampler, model, [turn], 3)
    sampler.release()
    check_greedy(sampler, model, [turn], 3)
    assert work["prefill"] == [39, 72 - 64, 72, 72]


def test_the_cache_follows_the_models_dtype(device):
    model = models.build("llama", device).bfloat16()
    sampler = sampler_of(model)
    sampler.sample(forest(), max_new_tokens=3)
    check_greedy(sampler, model.float(), forest(), 3)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 5},
        {"top_p": 0.4},
        {"min_p": 0.3},
        {"temperature": 1.5, "top_k": 20, "top_p": 0.7, "min_p": 0.5},
    ],
    ids=str,
)
def test_tokens_follow_the_distribution(device, options):
    model, prompt, count = models.shared("llama", device), tokens(5, 0), 4000
    (group,) = sampler_of(model, 1024, max_rows=500).sample(
        [prompt], count, max_new_tokens=1, seed=0, **options
    )
    scores = model(prompt[None].to(device)).logits[:, -1].detach().cpu() / options.get("temperature", 1)
    drawn = torch.tensor([one.tokens[0] for one in group])
    logprobs = torch.tensor([one.logprobs[0] for one in group])
    torch.testing.assert_close(logprobs, scores[0].log_softmax(-1)[drawn], rtol=0, atol=1e-4)
    for name, warper in (("top_k", "TopK"), ("top_p", "TopP"), ("min_p", "MinP")):
        if name in options:
            scores = getattr(transformers, f"{warper}LogitsWarper")(options[name])(None, scores)
    expected, seen = count * scores[0].softmax(-1), drawn.bincount(minlength=models.VOCABULARY)
    assert not seen[expected == 0].any()
    # Pearson's statistic has a mean of `freedom`, and a variance of about twice that.
    freedom = int((expected > 0).sum()) - 1
    assert ((seen - expected).square() / expected)[expected > 0].sum() < freedom + 5 * (2 * freedom) ** 0.5


def test_each_sample_continues_its_own_tokens(device, graphs):
    model, prompts = models.shared("llama", device), forest()[:3]
    groups = sampler_of(model, max_rows=9).sample(
        prompts, 6, max_new_tokens=20, temperature=0.8, stop_token_ids=range(8), seed=0
    )
    for prompt, group in zip(prompts, groups, strict=True):
        for drawn, logprobs, _ in group:
            logits = model(torch.tensor([prompt.tolist() + drawn[:-1]], device=device)).logits[
                0, -len(drawn) :
            ]
            expected = (logits / 0.8).log_softmax(-1)[range(len(drawn)), drawn]
            assert logprobs == pytest.approx(expected.tolist(), abs=1e-4)
    assert len({len(one.tokens) for group in groups for one in group}) > 3


def test_a_seed_repeats_and_leaves_torchs_generator_alone(device):
    sampler = sampler_of(models.shared("llama", device), 24, max_rows=6)

    def sample(seed):
        return tokens_of(sampler.sample(forest(), 3, max_new_tokens=9, stop_token_ids=range(8), seed=seed))

    torch.manual_seed(0)
    unseeded = sample(None)
    torch.manual_seed(0)
    assert sample(1) == sample(np.int64(1)) != sample(2)
    assert sample(None) == unseeded != sample(None)


def test_a_tiny_temperature_is_greedy(device):
    sampler = sampler_of(models.shared("llama", device))
    cold, greedy = (sampler.sample(forest(), max_new_tokens=4, temperature=t) for t in (1e-300, 0))
    assert tokens_of(cold) == tokens_of(greedy)


def test_input_as_users_pass_it(device, capsys):
    model, rows = models.build("llama", device), forest()
    sampler = sampler_of(model)
    model.generation_config.eos_token_id = end = int(alone(model, rows[0], max_new_tokens=2)[0, -1])
    expected = tokens_of(check_greedy(sampler, model, rows, 4, stops=[end]))
    for prompts in (
        left_padded(rows, device),
        [row.short().numpy() for row in rows],
        (r[None] for r in rows),
    ):
        with torch.inference_mode():
            groups = sampler.sample(prompts, max_new_tokens=torch.full([7], 4), temperature=0, progress=True)
        assert tokens_of(groups) == expected
        assert capsys.readouterr().err.endswith("7/7 completions\n")
    with torch.device("meta"):
        assert tokens_of(sampler.sample(rows, max_new_tokens=4, temperature=0)) == expected
    assert len(sampler.sample(rows[:1], max_new_tokens=4, temperature=0, stop_token_ids=[])[0][0].tokens) == 4
    assert sampler.sample([], max_new_tokens=4) == []


def test_float8_gives_what_generate_does(device, graphs):
    model, prompt = models.shared("llama", device), tokens(70, 0)
    groups = sampler_of(model, kv_dtype=torch.float8_e4m3fn).sample([prompt], max_new_tokens=9, temperature=0)
    assert graphs.replays == 8
    expected = hf.generate(model, prompt[None].to(device), max_new_tokens=9, kv_dtype="float8_e4m3fn")
    assert tokens_of(groups) == [expected[:, 70:].tolist()]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"prompts": [[1], []]}, ValueError, r"prompts\[1\] is empty"),
        ({"prompts": [1, 2]}, TypeError, r"prompts\[0\] is a int"),
        ({"prompts": [[97]]}, ValueError, "holds 97"),
        ({"n": 0}, ValueError, "n is 0"),
        ({"max_new_tokens": 1.5}, TypeError, "max_new_tokens is 1.5"),
        ({"max_new_tokens": [1, 2]}, ValueError, "has 2 entries, expected 1"),
        ({"max_new_tokens": 257}, ValueError, "need 257 positions"),
        ({"max_new_tokens": 200}, MemoryError, "raise max_cache_bytes"),
        ({"temperature": -1}, ValueError, "temperature is -1"),
        ({"temperature": float("nan")}, ValueError, "temperature is nan"),
        ({"top_p": 1.5}, ValueError, "top_p is 1.5"),
        ({"top_k": 0}, ValueError, "top_k is 0"),
        ({"stop_token_ids": ["."]}, TypeError, "stop_token_ids is '.'"),
        ({"seed": "a"}, TypeError, "seed is 'a'"),
    ],
)
def test_bad_input_is_named(device, options, error, message):
    sampler = sampler_of(models.shared("gpt2", device), 16)
    with pytest.raises(error, match=f"Sampler.sample: .*{message}"):
        sampler.sample(**{"prompts": [[1]], "max_new_tokens": 2, **options})


def test_logits_that_are_not_numbers_raise(device):
    model = models.build("llama", device)
    model.lm_head.weight.data[3] = torch.nan
    with pytest.raises(RuntimeError, match=r"after prompts\[0\] hold NaN"):
        sampler_of(model).sample([[1]], max_new_tokens=2)


def test_a_sampler_works_after_an_interrupt(device, monkeypatch):
    model = models.shared("llama", device)
    sampler = sampler_of(model, 20)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(hf._batching.Batcher, "_finish", interrupt)
        with pytest.raises(KeyboardInterrupt):
            sampler.sample(forest(), max_new_tokens=5)
    check_greedy(sampler, model, forest(), 5)


def test_release_frees_the_memory_without_the_garbage_collector(device):
    sampler = sampler_of(models.shared("llama", device), 1 << 14)
    sampler.sample(forest(), max_new_tokens=5)
    runner = weakref.ref(sampler._kept[0])
    held = torch.cuda.memory_allocated() if device == "cuda" else None
    gc.disable()
    try:
        sampler.release()
        assert runner() is None
        assert held is None or torch.cuda.memory_allocated() <= held - (1 << 14) * PAGE_BYTES
    finally:
        gc.enable()
