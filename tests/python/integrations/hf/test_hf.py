"""cascadekv.hf against each model's own eager attention."""

import copy

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from cascadekv import hf
from support import models
from support.machine import needs_model
from support.models import (
    LOGITS,
    alone,
    as_lists,
    check_against_eager,
    check_logits,
    check_tokens,
    forced,
    forest,
    left_padded,
    tokens,
)

pytestmark = pytest.mark.default_kernels


class StopAt(transformers.StoppingCriteria):
    def __init__(self, token):
        self.token, self.calls = token, 0

    def __call__(self, input_ids, scores, **_):
        self.calls += 1
        return input_ids[:, -1] == self.token


@pytest.mark.parametrize("num_beams", [1, 3])
@pytest.mark.parametrize("family", models.FAMILIES)
def test_logits_and_tokens_match_eager_attention(device, family, num_beams):
    inputs = left_padded(forest(), device)
    check_against_eager(models.shared(family, device), inputs, max_new_tokens=14, num_beams=num_beams)


@pytest.mark.parametrize("family", models.FAMILIES)
def test_verify_accepts(device, family):
    state = torch.get_rng_state()
    assert hf.verify(models.shared(family, device)) is None
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_float8_matches_eager_attention_on_rounded_keys_and_values(device, family, monkeypatch):
    model, inputs = models.shared(family, device), left_padded(forest(), device)
    float8 = {"kv_dtype": torch.float8_e4m3fn, "k_scale": [0.03, 1.7], "v_scale": 0.011}
    options = forced(inputs, 20)
    exact = torch.stack(model.generate(**inputs, **options, **LOGITS).logits)
    ours = torch.stack(hf.generate(model, **inputs, **options, **LOGITS, **float8).logits)
    answers = hf.prefill(model, tokens(37, 1), **float8).generate([tokens(5, 5)], max_new_tokens=20)

    def rounding(cache, k, v, layer, *others, update=transformers.DynamicCache.update, **named):
        k, v = (
            (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
            for x, scale in ((k, float8["k_scale"][layer]), (v, float8["v_scale"]))
        )
        return update(cache, k, v, layer, *others, **named)

    monkeypatch.setattr(transformers.DynamicCache, "update", rounding)
    right = torch.stack(model.generate(**inputs, **options, **LOGITS).logits)
    # An element that lies on the edge between two float8 values may round either way.
    assert (ours - right).norm() < 0.05 * (exact - right).norm()
    assert (
        as_lists(answers)
        == alone(model, torch.cat([tokens(37, 1), tokens(5, 5)]), max_new_tokens=20).tolist()
    )


def test_float8_without_scales_is_as_accurate_for_tiny_values_as_for_ordinary_ones(device):
    inputs, errors = left_padded(forest(), device), []
    options = {**inputs, **forced(inputs, 6), **LOGITS}
    for factor in (1, 2**-12):
        model = models.build("llama", device)
        for layer in model.model.layers:
            layer.self_attn.v_proj.weight.data.mul_(factor)
            layer.self_attn.o_proj.weight.data.div_(factor)
        ours, right = hf.generate(model, **options, kv_dtype="float8_e4m3fn"), model.generate(**options)
        errors.append(float((torch.stack(ours.logits) - torch.stack(right.logits)).norm()))
    assert errors[1] == pytest.approx(errors[0], rel=0.05)


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3_text", "gpt2"])
def test_bfloat16_is_about_as_accurate_as_sdpa(device, family):
    low = copy.deepcopy(models.shared(family, device)).bfloat16()
    low.set_attn_implementation("sdpa")
    exact = copy.deepcopy(low).float()
    inputs = left_padded([torch.cat([tokens(40, 0), tokens(3 + row, row)]) for row in range(16)], device)
    options = forced(inputs, 6)
    right, sdpa, ours = (
        torch.stack(run(**inputs, **options, **LOGITS).logits)
        for run in (exact.generate, low.generate, lambda **given: hf.generate(low, **given))
    )
    assert (ours - right).norm() <= 1.25 * (sdpa - right).norm()
    hf.verify(low)


def test_seeded_samples_are_those_of_stock_generation(device):
    model, inputs = models.shared("llama", device), left_padded(forest()[:3], device)
    options = {"do_sample": True, "top_p": 0.9, "num_return_sequences": 4, "max_new_tokens": 8}
    torch.manual_seed(1)
    expected = model.generate(**inputs, **options)
    torch.manual_seed(1)
    assert torch.equal(hf.generate(model, **inputs, **options), expected)
    assert len(expected.unique(dim=0)) == 12


@pytest.mark.parametrize("chunk", [None, 7])
def test_each_distinct_prefix_is_computed_once(device, chunk):
    model, rows, sizes = models.build("mistral", device), forest(), []
    expected = model.generate(**left_padded(rows, device), max_new_tokens=1)
    model.get_input_embeddings().register_forward_hook(lambda _, ids, out: sizes.append(ids[0].numel()))
    actual = hf.generate(model, **left_padded(rows, device), max_new_tokens=1, prefill_chunk_size=chunk)
    assert torch.equal(actual, expected)
    prefixes = {tuple(row[:end].tolist()) for row in rows for end in range(1, len(row))}
    assert sum(sizes) == len(prefixes) + len(rows)
    assert chunk is None or max(sizes) == chunk


@pytest.mark.parametrize("chunk", [None, 50, 17])
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_nested_prompts_take_passes_by_token_budget(device, family, chunk):
    model, text, sizes = models.build(family, device), tokens(120, 0), []
    rows = [torch.cat([text[: 3 * depth], tokens(depth % 4, depth)]) for depth in range(1, 41)]
    inputs = {**left_padded(rows, device), **LOGITS, "max_new_tokens": 2}
    expected = model.generate(**inputs)
    model.get_input_embeddings().register_forward_hook(lambda _, ids, out: sizes.append(ids[0].numel()))
    check_logits(hf.generate(model, **inputs, prefill_chunk_size=chunk), expected)
    total = len({tuple(row[:end].tolist()) for row in rows for end in range(1, len(row))})
    budget = chunk or total
    assert sizes[:-2] == [min(budget, total - done) for done in range(0, total, budget)]


def test_the_mask_is_inferred_as_stock_generation_does(device):
    inputs = {"input_ids": left_padded(forest(), device)["input_ids"]}
    for eos in (5, models.PAD):  # Where padding is also the end token, it counts as text.
        check_against_eager(models.shared("llama", device), inputs, max_new_tokens=3, eos_token_id=eos)


def test_a_single_token_needs_no_prefill(device):
    check_against_eager(models.shared("gpt2", device), left_padded([tokens(1, 0)], device), max_new_tokens=3)


def test_windows_count_real_tokens(device):
    model, text = models.shared("mistral", device), tokens(30, 0)
    ids = torch.cat([text[:26], torch.zeros(6, dtype=torch.long), text[26:]])[None].to(device)
    actual = hf.generate(model, ids, ids != 0, max_new_tokens=6)[:, 36:]
    assert torch.equal(actual, alone(model, text, max_new_tokens=6))


def test_streamers_criteria_and_configs_pass_through(device):
    class Recorder(list):
        def put(self, value):
            self.append(value.tolist())

        def end(self):
            self.append("end")

    model, inputs = models.shared("llama", device), left_padded([tokens(30, 0)], device)
    stop = int(alone(model, tokens(30, 0), max_new_tokens=4)[0, -1])
    config = transformers.GenerationConfig(max_new_tokens=20, repetition_penalty=1.01)
    stock, ours = Recorder(), Recorder()
    model.generate(**inputs, generation_config=config, streamer=stock, stopping_criteria=[StopAt(stop)])
    hf.generate(model, **inputs, generation_config=config, streamer=ours, stopping_criteria=[StopAt(stop)])
    assert ours == stock
    assert ours[-2:] == [[stop], "end"]


def test_stop_strings_pass_through(device):
    letters = {chr(ord("!") + token): token for token in range(models.VOCABULARY)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    backend.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    model, text = models.shared("llama", device), tokens(30, 0)
    unstopped = alone(model, text, max_new_tokens=8)[0]
    options = {
        "max_new_tokens": 8,
        "stop_strings": [tokenizer.decode(unstopped[2:4])],
        "tokenizer": tokenizer,
    }
    check_against_eager(model, left_padded([text], device), **options)
    answers = hf.prefill(model, text[:20]).generate([text[20:], tokens(3, 1)], **options)
    assert answers[0].tolist() == unstopped[:4].tolist()


def test_the_result_holds_no_cache(device):
    model = models.shared("llama", device)
    result = hf.generate(model, **left_padded(forest(), device), max_new_tokens=2, **LOGITS)
    assert list(result) == ["sequences", "logits"]


def test_a_checkpoints_choice_of_cache_is_overridden(device):
    model, inputs = models.build("llama", device), left_padded(forest(), device)
    expected = model.generate(**inputs, max_new_tokens=4)
    model.generation_config.use_cache, model.generation_config.cache_implementation = False, "static"
    assert torch.equal(hf.generate(model, **inputs, max_new_tokens=4), expected)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 3, "num_return_sequences": 2}], ids=["greedy", "beams"]
)
def test_a_document_answers_as_each_row_does_alone(device, family, options):
    model, text = models.shared(family, device), tokens(45, 0)
    questions = [tokens(6, 1), tokens(1, 2), torch.cat([tokens(6, 1), tokens(20, 3)]), tokens(0, 4)]
    options = {**options, "max_new_tokens": 8, "repetition_penalty": 1.3}
    expected = [as_lists(alone(model, torch.cat([text, question]), **options)) for question in questions]
    document = hf.prefill(model, text[None].to(device))
    text.zero_()
    pages = document._store.pages_used
    assert as_lists(document.generate(questions, **options)) == [row for rows in expected for row in rows]
    assert as_lists(document.generate([questions[2].tolist()], **options)) == expected[2]
    assert as_lists(document.generate([questions[0][None].to(device)], **options)) == expected[0]
    assert document.generate([]) == []
    assert document._store.pages_used == pages


@pytest.mark.parametrize("ending", ["eos", "criterion", "beams"])
def test_answers_end_with_the_token_that_ended_them(device, ending):
    model, text = models.shared("llama", device), tokens(20, 0)
    questions = [tokens(3 + seed, seed) for seed in range(1, 5)]
    common = {"max_new_tokens": 12, **({"num_beams": 2, "length_penalty": 0.0} if ending == "beams" else {})}
    stop = int(alone(model, torch.cat([text, questions[0]]), **common)[0, 2])
    criterion = StopAt(stop)
    options = common | (
        {"stopping_criteria": [criterion]} if ending == "criterion" else {"eos_token_id": stop}
    )
    answers = hf.prefill(model, text).generate(questions, **options)
    assert criterion.calls == (12 if ending == "criterion" else 0)
    assert as_lists(answers) == [alone(model, torch.cat([text, q]), **options)[0].tolist() for q in questions]
    assert len(set(map(len, answers))) > 1


@pytest.mark.parametrize("option", ["no_repeat_ngram_size", "encoder_no_repeat_ngram_size"])
@pytest.mark.parametrize("num_beams", [1, 2])
def test_a_documents_padding_makes_no_ngrams(device, option, num_beams):
    model, text = models.shared("llama", device), tokens(20, 0)
    first = int(text[0])  # The padding repeats it, so a ban on the padded row would forbid it twice over.
    questions = [torch.tensor([first]), tokens(9, 1)]
    options = {option: 2, "num_beams": num_beams, "max_new_tokens": 4, "sequence_bias": [[[first], 20.0]]}
    expected = [alone(model, torch.cat([text, question]), **options)[0].tolist() for question in questions]
    assert expected[0][0] == first
    assert as_lists(hf.prefill(model, text).generate(questions, **options)) == expected


@pytest.mark.parametrize("dtype", [torch.int32, torch.int16, torch.uint8, torch.uint16], ids=str)
def test_token_ids_may_have_any_integer_dtype(device, dtype):
    model, inputs = models.shared("llama", device), left_padded(forest(), device)
    narrow = {name: value.to(dtype) for name, value in inputs.items()}
    assert torch.equal(
        hf.generate(model, **narrow, max_new_tokens=3), model.generate(**inputs, max_new_tokens=3)
    )
    answers = hf.prefill(model, tokens(20, 0).to(dtype)).generate(
        [tokens(4, 1).to(dtype).numpy()], max_new_tokens=3
    )
    assert (
        as_lists(answers) == alone(model, torch.cat([tokens(20, 0), tokens(4, 1)]), max_new_tokens=3).tolist()
    )


def test_the_arguments_that_trainers_and_tokenizers_pass(device):
    model, inputs = models.shared("llama", device), left_padded(forest(), device)
    expected, ids = model.generate(**inputs, max_new_tokens=3), inputs["input_ids"]
    for arguments in (
        {"inputs": ids, "attention_mask": inputs["attention_mask"].bool()},
        {**inputs, "synced_gpus": False, "assistant_model": None, "use_cache": True},
        {**inputs, "prefill_chunk_size": np.int64(9), "pad_token_id": torch.tensor(models.PAD)},
        transformers.BatchEncoding({**inputs, "token_type_ids": torch.zeros_like(ids)}),
    ):
        assert torch.equal(hf.generate(model, **arguments, max_new_tokens=3), expected)


def test_questions_may_be_a_tokenizers_padded_output(device):
    document, questions = (
        hf.prefill(models.shared("llama", device), tokens(20, 0)),
        [tokens(3, 1), tokens(8, 2)],
    )
    expected = as_lists(document.generate(questions, max_new_tokens=4))
    padded = left_padded(questions, device)
    for encoding in (
        padded,
        {name: value.tolist() for name, value in padded.items()},
        {"input_ids": questions},
    ):
        assert as_lists(document.generate(transformers.BatchEncoding(encoding), max_new_tokens=4)) == expected


def test_torchs_default_device_does_not_matter(device):
    model, inputs = models.shared("llama", device), left_padded(forest(), device)
    text, questions = tokens(20, 0), [[1, 2, 3], [4]]
    answers = as_lists(hf.prefill(model, text).generate(questions, max_new_tokens=3))
    with torch.device("meta"):
        check_against_eager(model, inputs, max_new_tokens=3)
        assert as_lists(hf.prefill(model, text).generate(questions, max_new_tokens=3)) == answers
        hf.verify(model)


STORY = "The lighthouse keeper, Ada, rowed to the village every Friday for oil, bread and letters.\n"
QUESTIONS = ["Question: Who is the keeper?\nAnswer:", "Question: On which day did she row out?\nAnswer:"]


def load_smollm2(device):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager"
    )
    return model.to(device), transformers.AutoTokenizer.from_pretrained(name, padding_side="left")


@needs_model
@pytest.mark.parametrize("num_beams", [1, 3])
def test_smollm2_has_eagers_tokens_and_float64s_logits(device, num_beams):
    model, tokenizer = load_smollm2(device)
    inputs = tokenizer([STORY + question for question in QUESTIONS], padding=True, return_tensors="pt")
    options = {**inputs.to(device), **LOGITS, "max_new_tokens": 8, "num_beams": num_beams}
    actual, eager = hf.generate(model, **options), model.generate(**options)
    check_tokens(actual, eager)
    model.double().set_attn_implementation("sdpa")  # Eager attention takes its softmax in float32.
    check_logits(actual, model.generate(**options))


@needs_model
def test_smollm2_answers_questions_and_is_verified(device):
    model, tokenizer = load_smollm2(device)
    options = {"max_new_tokens": 16, "stop_strings": ["."], "tokenizer": tokenizer}
    story, *questions = (torch.tensor(ids) for ids in tokenizer([STORY, *QUESTIONS]).input_ids)
    expected = [alone(model, torch.cat([story, question]), **options)[0] for question in questions]
    assert as_lists(hf.prefill(model, story).generate(questions, **options)) == as_lists(expected)
    hf.verify(model)
    hf.verify(model.bfloat16())
