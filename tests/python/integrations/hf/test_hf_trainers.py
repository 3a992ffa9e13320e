"""TRL's GRPO and DPO trainers take the same steps with an enabled model, and compute fewer tokens."""

import copy

import peft
import pytest
import tokenizers
import torch
import transformers
from cascadekv import PerformanceWarning, hf
from support import models, training
from support.machine import needs_model

trl = pytest.importorskip("trl")
accelerate = pytest.importorskip("accelerate")
datasets = pytest.importorskip("datasets")
pyarrow = pytest.importorskip("pyarrow")

pytestmark = [pytest.mark.default_kernels, pytest.mark.filterwarnings("error:.*runs without cascadekv")]


@pytest.fixture(autouse=True)
def no_usage_reports(monkeypatch):
    monkeypatch.setenv("CI", "1")  # TRL then sends none.


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """It keeps one precision for the whole process."""
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def words(count, seed):
    return " ".join(f"w{token}" for token in models.tokens(count, seed).tolist())


def dataset(**columns):
    """With a given fingerprint, since datasets 5.2 cannot hash a table of pyarrow 27."""
    return datasets.Dataset(pyarrow.table(columns), fingerprint="given")


def tiny_model(device):
    vocabulary = {"<pad>": 0, "<end>": 1} | {f"w{token}": token for token in range(2, models.VOCABULARY)}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="w2"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, pad_token="<pad>", eos_token="<end>"
    )
    return models.build("llama", device, eos_token_id=1), tokenizer


def train(kind, model, tokenizer, folder, is_lora, steps=2, bf16=False, new_tokens=5):
    """Returns how the weights moved. Plain descent keeps that proportional to the gradients."""
    settings = {
        "output_dir": folder,
        "use_cpu": model.device.type == "cpu",
        "bf16": bf16,
        "max_steps": steps,
        "optim": "sgd",
        "learning_rate": 0.1,
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    prompts = [words(30 + 3 * seed, seed) for seed in range(4)]
    common = {
        "processing_class": tokenizer,
        "peft_config": peft.LoraConfig(task_type="CAUSAL_LM") if is_lora else None,
    }
    torch.manual_seed(0)
    if kind == "grpo":
        trainer = trl.GRPOTrainer(
            model,
            lambda completion_ids, **_: [float(sum(ids) % 7) for ids in completion_ids],
            trl.GRPOConfig(**settings, max_completion_length=new_tokens, num_generations=4),
            dataset(prompt=prompts),
            **common,
        )
    else:
        answers = {
            name: [f" {words(size, seed)}" for seed in range(4)]
            for name, size in (("chosen", 3), ("rejected", 6))
        }
        pairs = dataset(prompt=prompts, **answers)
        reference = None if is_lora else copy.deepcopy(model)
        trainer = trl.DPOTrainer(model, reference, trl.DPOConfig(**settings), train_dataset=pairs, **common)
    trained = {name: one for name, one in trainer.model.named_parameters() if one.requires_grad}
    before = {name: one.detach().clone() for name, one in trained.items()}
    trainer.train()
    return {name: one.detach() - before[name] for name, one in trained.items()}


def check(kind, stock, tokenizer, folder, is_lora, **options):
    enabled = hf.enable(copy.deepcopy(stock))
    trained_tokens = []
    for model in (stock, enabled):
        sizes = []
        model.model.norm.register_forward_hook(
            lambda _, __, out, sizes=sizes: sizes.append(out.shape[:2].numel() * torch.is_grad_enabled())
        )
        trained_tokens.append(sizes)
    expected, actual = (
        train(kind, model, tokenizer, folder, is_lora, **options) for model in (stock, enabled)
    )
    assert any(one.any() for one in expected.values())
    training.check_gradients(actual, expected, tolerance=1e-3)  # Subtracting weights loses digits.
    assert sum(trained_tokens[1]) < 0.6 * sum(trained_tokens[0])


@pytest.mark.parametrize("kind", ["grpo", "dpo"])
@pytest.mark.parametrize("is_lora", [False, True], ids=["full", "lora"])
def test_a_trainer_takes_the_same_steps(device, kind, is_lora, tmp_path):
    check(kind, *tiny_model(device), tmp_path, is_lora)


@pytest.mark.filterwarnings("error::cascadekv.PerformanceWarning")
@pytest.mark.parametrize("is_lora", [False, True], ids=["full", "lora"])
def test_rollouts_replay_graphs_under_the_default_mixed_precision(device, graphs, is_lora, tmp_path):
    model, tokenizer = tiny_model(device)
    moves = train("grpo", hf.enable(model), tokenizer, tmp_path, is_lora, bf16=True, new_tokens=12)
    assert any(one.any() for one in moves.values())
    assert graphs.captures >= 2
    assert graphs.replays >= 16


@pytest.mark.parametrize("is_enabled_first", [False, True])
def test_replays_under_mixed_precision_equal_eager_steps(device, graphs, is_enabled_first):
    model, inputs = models.build("llama", device), models.left_padded(models.forest(), device)
    accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=device == "cpu")
    steps = [hf.enable, accelerator.prepare_model]
    for step in steps if is_enabled_first else reversed(steps):
        step(model)
    forced = {"max_new_tokens": 10, "prefix_allowed_tokens_fn": lambda *_: [7], **models.LOGITS}
    replayed = hf.generate(model, **inputs, **forced)
    assert graphs.replays > 0
    model.model.norm.register_forward_hook(lambda *_: None)
    with pytest.warns(PerformanceWarning, match="has a forward hook"):
        eager = hf.generate(model, **inputs, **forced)
    replayed, eager = torch.stack(replayed.logits), torch.stack(eager.logits)
    assert (replayed - eager).norm() <= 2e-2 * eager.norm()


def test_a_model_can_be_enabled_again_after_accelerate_has_wrapped_it(device):
    model, inputs = models.build("llama", device), models.left_padded(models.forest(), device)
    accelerate.Accelerator(mixed_precision="bf16", cpu=device == "cpu").prepare_model(hf.enable(model))
    expected = model(**inputs).logits
    assert torch.equal(hf.enable(hf.disable(model))(**inputs).logits, expected)


@needs_model
def test_grpo_with_smollm2(device, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    check("grpo", model, transformers.AutoTokenizer.from_pretrained(name), tmp_path, is_lora=True, steps=1)
