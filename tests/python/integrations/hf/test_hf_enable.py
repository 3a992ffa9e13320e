"""After `hf.enable`, code that calls `model.generate` gets stock's results for less work."""

import copy
import pickle
import warnings

import peft
import pytest
import tokenizers
import torch
import transformers
from cascadekv import PerformanceWarning, hf
from support import models
from support.machine import needs_model
from support.models import forest, left_padded, tokens
from support.training import count_tokens

pytestmark = [pytest.mark.default_kernels, pytest.mark.filterwarnings("error:.*runs without cascadekv")]


class Recorder(list):
    def put(self, value):
        self.append(value.tolist())

    def end(self):
        self.append("end")


@pytest.mark.parametrize("wrapping", ["none", "lora before", "lora after"])
def test_generate_shares_prefixes_until_it_is_disabled(device, wrapping):
    def with_lora(model):
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"], init_lora_weights=False)
        return peft.get_peft_model(model, config).eval()

    model, inputs = models.build("llama", device), left_padded(forest(), device)
    model = with_lora(model) if wrapping == "lora before" else model
    assert hf.enable(hf.enable(model)) is model
    model = with_lora(model) if wrapping == "lora after" else model
    sizes = count_tokens(model)

    def run(generate):
        sizes.clear()
        torch.manual_seed(0)
        return generate(**inputs, do_sample=True, num_return_sequences=3, max_new_tokens=4).tolist(), sum(
            sizes
        )

    ours, direct = run(model.generate), run(lambda **options: hf.generate(model, **options))
    assert hf.disable(hf.disable(model)) is model
    stock = run(model.generate)
    assert ours == direct
    assert ours[0] == stock[0]
    assert ours[1] < stock[1] / 5


def test_arguments_by_position_and_a_streamer(device):
    model, ids = models.build("llama", device), tokens(20, 0)[None].to(device)
    config, streams = transformers.GenerationConfig(max_new_tokens=5), [Recorder(), Recorder()]
    expected = model.generate(ids, config, streamer=streams[0])
    assert torch.equal(hf.enable(model).generate(ids, config, streamer=streams[1]), expected)
    assert streams[0] == streams[1]


def test_copies_of_the_model_generate_from_their_own_weights(device):
    model, inputs = hf.enable(models.build("llama", device)), left_padded(forest(), device)
    expected, copies = model.generate(**inputs, max_new_tokens=3), [copy.deepcopy(model)]
    copies.append(pickle.loads(pickle.dumps(model)))
    model.lm_head.weight.data.neg_()
    for twin in copies:
        assert torch.equal(twin.generate(**inputs, max_new_tokens=3), expected)
        assert torch.equal(hf.enable(twin).generate(**inputs, max_new_tokens=3), expected)


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({}, {"use_cache": False}, "use_cache=False is not supported"),
        ({}, {"prompt_lookup_num_tokens": 2}, "prompt_lookup_num_tokens"),
        ({}, {"return_dict_in_generate": True}, "asks for a cache"),
        ({"attention_dropout": 0.5}, {}, "attention dropout"),
        (
            {"max_position_embeddings": 22, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
            {"eos_token_id": 1},
            "rescales past 22 tokens",
        ),
    ],
    ids=["option", "assisted", "cache", "dropout", "length"],
)
def test_a_call_that_cannot_be_served_runs_as_before_and_warns_once(device, changes, options, cause):
    model, inputs = models.build("llama", device, **changes).train(), left_padded([tokens(20, 0)], device)

    def run():
        torch.manual_seed(0)
        model.generate(**inputs, **options, max_new_tokens=6, streamer=(stream := Recorder()))
        return stream

    expected = run()
    hf.enable(model)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        assert run() == run() == expected
    (message,) = (str(one.message) for one in said if one.category is PerformanceWarning)
    assert message.startswith("model.generate: LlamaForCausalLM runs without cascadekv: ")
    assert cause in message


def test_prompt_tuning_that_is_added_later_is_still_applied(device):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    model = peft.get_peft_model(hf.enable(models.build("llama", device)), config).eval()
    inputs = {**left_padded([tokens(5, 0)], device), "max_new_tokens": 4}
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        ours = model.generate(**inputs)
    assert any(one.category is PerformanceWarning for one in said)
    assert torch.equal(ours, hf.disable(model).generate(**inputs))


def test_errors_are_the_callers_own(device):
    model, inputs, calls = hf.enable(models.build("llama", device)), left_padded(forest(), device), []
    with pytest.raises(ValueError, match="not used by the model"):
        model.generate(**inputs, max_new_tokenz=3)

    def fail(input_ids, scores):
        calls.append(input_ids)
        raise ValueError("from the processor")

    with pytest.raises(ValueError, match="from the processor"):
        model.generate(**inputs, max_new_tokens=3, logits_processor=[fail])
    assert len(calls) == 1
    with pytest.raises(ValueError, match=r"hf\.enable: .* its dtype is torch\.float64"):
        hf.enable(models.build("llama").double())


def check_pipeline(model, tokenizer, prompts):
    pipeline = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer, device=model.device)
    sizes, options = (
        count_tokens(model),
        {"max_new_tokens": 5, "do_sample": False, "batch_size": len(prompts)},
    )
    expected, stock_tokens = pipeline(prompts, **options), sum(sizes)
    sizes.clear()
    hf.enable(model)
    assert pipeline(prompts, **options) == expected
    assert sum(sizes) < stock_tokens * 0.75


def test_a_pipeline(device):
    letters = {chr(ord("!") + token): token for token in range(models.VOCABULARY)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="!", padding_side="left"
    )
    check_pipeline(
        models.build("llama", device), tokenizer, ["abcde" * 6 + end for end in ("x", "yy", "zzz")]
    )


@needs_model
def test_a_pipeline_with_smollm2(device):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    chats = [[{"role": "user", "content": f"Name a {thing}."}] for thing in ("colour", "large animal")]
    check_pipeline(model, transformers.AutoTokenizer.from_pretrained(name, padding_side="left"), chats)
