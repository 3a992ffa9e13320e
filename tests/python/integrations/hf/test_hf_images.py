"""A processor's output: each different image is computed once, and rows part where their images differ."""

import functools

import pytest
import torch
import transformers
from cascadekv import hf
from support import models
from support.models import as_lists, check_against_eager, left_padded, tokens

pytestmark = pytest.mark.default_kernels

IMAGE, START, END = range(models.VOCABULARY, models.VOCABULARY + 3)
_QWEN = {"image_token_id": IMAGE, "vision_start_token_id": START, "vision_end_token_id": END}
_QWEN_VISION = {
    "depth": 2,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_heads": 2,
    "out_hidden_size": 64,
    "patch_size": 2,
}
_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
#: The text model's fields, and the others.
FAMILIES = {
    "qwen2_5_vl": (
        models.fields("llama") | {"rope_parameters": _ROPE},
        {**_QWEN, "vision_config": {**_QWEN_VISION, "fullatt_block_indexes": [1], "window_size": 8}},
    ),
    "qwen3_vl": (
        models.fields("llama") | {"rope_parameters": _ROPE, "head_dim": 16},
        {
            **_QWEN,
            "vision_config": {**_QWEN_VISION, "deepstack_visual_indexes": [0], "num_position_embeddings": 16},
        },
    ),
    "qwen3_5": (
        models.fields("qwen3_5_text") | {"rope_parameters": _ROPE | {"partial_rotary_factor": 0.5}},
        {**_QWEN, "vision_config": {**_QWEN_VISION, "num_position_embeddings": 16}},
    ),
    "gemma3": (
        models.fields("gemma3_text"),
        {
            "image_token_index": IMAGE,
            "mm_tokens_per_image": 16,  # More than the window.
            "vision_config": {
                "hidden_size": 32,
                "intermediate_size": 32,
                "num_hidden_layers": 1,
                "num_attention_heads": 2,
                "image_size": 8,
                "patch_size": 2,
            },
        },
    ),
    "gemma4": (
        models.fields("gemma4_text")
        | {"use_bidirectional_attention": "vision", "vocab_size_per_layer_input": 128},
        {
            "image_token_id": IMAGE,
            "vision_config": {
                "hidden_size": 32,
                "intermediate_size": 32,
                "num_hidden_layers": 1,
                "num_attention_heads": 2,
                "num_key_value_heads": 2,
                "head_dim": 16,
                "patch_size": 2,
                "pooling_kernel_size": 2,
                "position_embedding_size": 8,
            },
        },
    ),
}
SYSTEM = tokens(21, 1)


@functools.cache
def model_of(family, device):
    text, others = FAMILIES[family]
    config = transformers.AutoConfig.for_model(family, text_config=text | {"vocab_size": 128}, **others)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
        for parameter in model.parameters():  # Gemma's projection of an image starts at zero.
            parameter.add_(0.05 * torch.randn_like(parameter))
    return model.to(device).eval()


def image(family, seed):
    """Its count of tokens, and its inputs."""
    draw = functools.partial(torch.rand, generator=torch.Generator().manual_seed(seed))
    if family == "gemma3":
        return 16, {"pixel_values": 4 * draw(1, 3, 8, 8) - 2}
    if family == "gemma4":
        places = torch.cartesian_prod(torch.arange(8), torch.arange(8))
        return 16, {"pixel_values": draw(1, 64, 12), "image_position_ids": places[None]}
    height, width = (8, 8) if seed < 10 else (4, 12)
    grid = torch.tensor([[1, height, width]])
    return height * width // 4, {"pixel_values": 4 * draw(height * width, 24) - 2, "image_grid_thw": grid}


def processed(model, rows):
    """What a processor returns. A row is a list of text tokens, and of seeds that each stand for an image."""
    family, images = model.config.model_type, []

    def ids_of(part):
        if not isinstance(part, int):
            return part
        count, inputs = image(family, part)
        images.append(inputs)
        return torch.tensor([START, *[IMAGE] * count, END])

    inputs = left_padded([torch.cat(list(map(ids_of, row))) for row in rows], model.device)
    inputs["token_type_ids" if family == "gemma3" else "mm_token_type_ids"] = (
        inputs["input_ids"] == IMAGE
    ).long()
    return inputs | {name: torch.cat([one[name] for one in images]).to(model.device) for name in images[0]}


ROWS = [
    [SYSTEM, 0, tokens(5, 2)],
    [SYSTEM, 1, tokens(5, 2)],  # Equal tokens, another image.
    [SYSTEM, 0, tokens(9, 3), 10, tokens(2, 4)],
    [SYSTEM, tokens(3, 5)],
    [10, tokens(1, 6)],
]


@pytest.fixture
def encoded():
    """Starts to count the images that go through a model's vision tower."""
    passes, hooks = [], []

    def watch(model):
        tower = getattr(model.model, "visual", None) or model.model.vision_tower
        hooks.append(tower.register_forward_hook(lambda *_: passes.append(1)))
        return passes

    yield watch
    for hook in hooks:
        hook.remove()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_batch_equals_eager(device, graphs, family):
    model = model_of(family, device)
    check_against_eager(model, processed(model, ROWS), max_new_tokens=8)
    # On a GPU, transformers 5.17 swaps the experts' kernel after one step, so the next is eager too.
    may_swap = device != "cpu" and hasattr(model, "_optimize_model_for_decode")
    assert graphs.replays == 7 - (may_swap and "grouped_mm" in model.get_experts_implementation().values())
    check_against_eager(model, processed(model, ROWS[:2]), max_new_tokens=3, num_beams=2)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_document_with_an_image_answers_many_questions(device, encoded, family):
    model, questions = model_of(family, device), [tokens(5, 2), tokens(0, 0), tokens(20, 3)]
    expected = model.generate(**processed(model, [[SYSTEM, 0, one] for one in questions]), max_new_tokens=4)
    passes = encoded(model)
    document = hf.prefill(model, **processed(model, [[SYSTEM, 0]]))
    assert as_lists(document.generate(questions, max_new_tokens=4)) == expected[:, -4:].tolist()
    assert len(passes) == 1


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.filterwarnings("ignore:.*has a forward hook")
def test_a_sampler_computes_each_image_once_across_rounds_and_calls(device, encoded, family):
    model = model_of(family, device)
    batches = [
        processed(model, rows) for rows in (ROWS, [[SYSTEM, seed, tokens(20, 7)] for seed in (0, 1, 2)])
    ]
    expected = [model.generate(**inputs, **models.LOGITS, max_new_tokens=4) for inputs in batches]
    sampler, passes = hf.Sampler(model, max_rows=2, max_cache_bytes=1 << 22), encoded(model)
    for inputs, stock, images in zip(batches, expected, [4, 5], strict=True):
        groups = sampler.sample(inputs, 2, max_new_tokens=4, temperature=0)
        logprobs = torch.stack(stock.logits, 1).log_softmax(-1).amax(-1).tolist()
        assert [group[1].logprobs for group in groups] == [pytest.approx(row, abs=1e-4) for row in logprobs]
        assert len(passes) == images


@pytest.mark.filterwarnings("error::cascadekv.PerformanceWarning")
def test_compiled_layers_leave_an_image_bidirectional(device, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    model = model_of("gemma3", device)
    inputs = processed(model, ROWS[:1])
    logits = model.generate(**inputs, **models.LOGITS, max_new_tokens=2).logits
    sampler = hf.Sampler(model, compile=True, max_cache_bytes=1 << 22)
    ((ours,),) = sampler.sample(inputs, max_new_tokens=2, temperature=0)
    assert ours.logprobs == pytest.approx(torch.cat(logits).log_softmax(-1).amax(-1).tolist(), abs=1e-4)


def test_equal_images_in_one_batch_are_computed_once(device, encoded):
    model = model_of("gemma3", device)
    passes = encoded(model)
    hf.generate(model, **processed(model, ROWS), max_new_tokens=1, do_sample=True, num_return_sequences=3)
    assert len(passes) == 4


def test_images_that_cannot_be_served():
    model = model_of("qwen2_5_vl", "cpu")
    inputs, text = processed(model, ROWS[:2]), models.shared("llama")
    document, sampler = hf.prefill(model, SYSTEM), hf.Sampler(model)
    cut = {
        name: one[:, :-6] if one.shape == inputs["input_ids"].shape else one for name, one in inputs.items()
    }
    for message, changed in [
        ("image_grid_thw has 1 rows, expected 2", {"image_grid_thw": inputs["image_grid_thw"][:1]}),
        ("pixel_values has 64 rows, expected 128", {"pixel_values": inputs["pixel_values"][:64]}),
        ("mm_token_type_ids other than 1 for images", {"mm_token_type_ids": 2 * inputs["mm_token_type_ids"]}),
        ("pixel_values_videos.* is not supported", {"pixel_values_videos": inputs["pixel_values"]}),
        ("row 0 ends in an image", cut),
    ]:
        with pytest.raises(ValueError, match=message):
            hf.generate(model, **inputs | changed)
        with pytest.raises(ValueError, match=message):
            sampler.sample(inputs | changed, max_new_tokens=1)
    with pytest.raises(ValueError, match=r"give the images to hf\.prefill"):
        document.generate(inputs)
    with pytest.raises(ValueError, match="pixel_values is not supported, as the model has no image_token_id"):
        hf.generate(text, SYSTEM[None], pixel_values=inputs["pixel_values"])
    with pytest.raises(ValueError, match="expected an unpadded prompt"):
        hf.prefill(model, SYSTEM, attention_mask=torch.arange(len(SYSTEM)).clamp(max=1))
    with pytest.raises(TypeError, match="the input max_new_tokens is not supported"):
        hf.prefill(model, SYSTEM, max_new_tokens=1)
    gemma = model_of("gemma3", "cpu")
    with pytest.raises(ValueError, match="images cannot fit float8 scales"):
        hf.generate(gemma, **processed(gemma, ROWS[:1]), kv_dtype="float8_e4m3fn")
