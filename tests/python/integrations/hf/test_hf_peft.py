"""Models with PEFT adapters, and models that accelerate has prepared."""

import accelerate
import peft
import pytest
import torch
import transformers
from cascadekv import hf
from support import models
from support.models import alone, as_lists, check_against_eager, forest, left_padded, tokens

pytestmark = pytest.mark.default_kernels

TEXT, QUESTION = tokens(40, 0), tokens(4, 1)
COMMON = {"task_type": "CAUSAL_LM", "target_modules": ["k_proj", "v_proj"]}
ADAPTERS = {
    "lora": lambda: peft.LoraConfig(**COMMON),
    "dora": lambda: peft.LoraConfig(**COMMON, use_dora=True, modules_to_save=["lm_head"]),
    "adalora": lambda: peft.AdaLoraConfig(**COMMON, total_step=1),
    "ia3": lambda: peft.IA3Config(**COMMON, feedforward_modules=[]),
    "ln_tuning": lambda: peft.LNTuningConfig(task_type="CAUSAL_LM"),
    "loha": lambda: peft.LoHaConfig(**COMMON),
    "lokr": lambda: peft.LoKrConfig(**COMMON),
    "oft": lambda: peft.OFTConfig(**COMMON),
    "trainable_tokens": lambda: peft.TrainableTokensConfig(token_indices=[int(TEXT[1])]),
    "vera": lambda: peft.VeraConfig(**COMMON, r=8),
}


def adapted(device, kind="lora", **options):
    """With adapter weights as after training, because new ones change nothing."""
    torch.manual_seed(0)
    model = peft.get_peft_model(models.build("llama", device), ADAPTERS[kind](), **options)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.add_(0.1 * torch.randn_like(parameter))
    return model.eval()


@pytest.mark.parametrize("kind", ADAPTERS)
def test_adapters_are_applied(device, kind):
    model, inputs = adapted(device, kind), left_padded([TEXT, tokens(9, 2)], device)
    assert not torch.equal(model(**inputs).logits, models.shared("llama", device)(**inputs).logits)
    check_against_eager(model, inputs, max_new_tokens=4)
    document = hf.prefill(model, TEXT)
    expected = alone(model, torch.cat([TEXT, QUESTION]), max_new_tokens=4).tolist()
    assert as_lists(document.generate([QUESTION], max_new_tokens=4)) == expected
    with model.disable_adapter(), pytest.raises(ValueError, match=r"changed .*after prefill"):
        document.generate([QUESTION])


def test_every_wrapper_of_an_adapted_model(device):
    model, inputs = adapted(device), left_padded(forest(), device)
    for held_as in (torch.compile(model), model.base_model, model.get_base_model()):
        check_against_eager(model, inputs, held_as, max_new_tokens=3)
    check_against_eager(adapted(device, mixed=True), inputs, max_new_tokens=3)
    hf.verify(model)
    model.generation_config = transformers.GenerationConfig(max_new_tokens=2, repetition_penalty=2.0)
    assert torch.equal(hf.generate(model, **inputs), model.generate(**inputs))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.set_adapter("other"),
        lambda model: model.base_model.disable_adapter_layers(),
        lambda model: model.merge_adapter(),
        lambda model: model.merge_and_unload(),
        lambda model: model.get_base_model().model.layers[0].self_attn.k_proj.set_scale("default", 0.5),
    ],
    ids=["set_adapter", "disable", "merge", "merge_and_unload", "scale"],
)
def test_a_document_is_refused_after_its_adapters_change(device, change):
    model = adapted(device)
    model.add_adapter("other", ADAPTERS["lora"]())
    document = hf.prefill(model, TEXT)
    change(model)
    with pytest.raises(ValueError, match=r"changed .*after prefill; prefill again"):
        document.generate([QUESTION])


def test_a_document_is_refused_after_transformers_disables_its_adapters(device):
    model = models.build("llama", device)
    model.add_adapter(peft.LoraConfig(**COMMON, init_lora_weights=False))
    document = hf.prefill(model, TEXT)
    model.disable_adapters()
    with pytest.raises(ValueError, match="adapters changed after prefill"):
        document.generate([QUESTION])
    model.enable_adapters()
    expected = alone(model, torch.cat([TEXT, QUESTION]), max_new_tokens=4).tolist()
    assert as_lists(document.generate([QUESTION], max_new_tokens=4)) == expected


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), "adds virtual tokens"),
        (peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), "adds virtual tokens"),
        (peft.LoraConfig(**COMMON, alora_invocation_tokens=[5]), "acts only after its invocation tokens"),
        (peft.PolyConfig(**COMMON), "is POLY, expected one of"),
    ],
    ids=["prompt", "prefix", "activated", "poly"],
)
def test_adapters_that_need_their_wrapper_are_refused(config, cause):
    model = peft.get_peft_model(models.build("llama"), config)
    with pytest.raises(ValueError, match=f"LlamaForCausalLM is not supported: its adapter 'default' {cause}"):
        hf.generate(model, TEXT[None])


def test_a_model_that_accelerate_prepared_for_mixed_precision(device):
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)  # It is global to the process.
    model = accelerate.Accelerator(mixed_precision="bf16", cpu=device == "cpu").prepare(models.build("llama"))
    document = hf.prefill(model, TEXT)
    assert document._store.layout.dtype == torch.bfloat16
    assert len(document.generate([QUESTION], max_new_tokens=2)[0]) == 2
    hf.verify(model)
