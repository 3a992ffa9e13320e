"""A call depends on no earlier call, disturbs no other, and leaves nothing behind however it ends."""

import gc
import itertools
import random
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cascadekv import hf
from support import models, shrinking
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

pytestmark = pytest.mark.default_kernels


def tiny(name, device, head_dim=None):
    config = shrinking.shrunk_config(name, head_dim)
    config.vision_config.out_hidden_size = config.text_config.hidden_size
    return shrinking.build(name, config, device)


def image_prompt(model):
    """One row with an image of 8 x 8 patches, which become 16 tokens."""
    config, vision = model.config, model.config.vision_config
    image = torch.tensor([config.vision_start_token_id, *[config.image_token_id] * 16])
    ids = torch.cat([tokens(3, 0), image, tokens(4, 1)])[None]
    patch = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
    inputs = {
        "input_ids": ids,
        "mm_token_type_ids": (ids == config.image_token_id).long(),
        "pixel_values": torch.randn(64, patch, generator=torch.Generator().manual_seed(0)),
        "image_grid_thw": torch.tensor([[1, 8, 8]]),
    }
    return {name: value.to(model.device) for name, value in inputs.items()}


def test_the_position_offsets_of_an_image_neither_leak_in_nor_get_lost(device):
    model = tiny("Qwen2_5_VLForConditionalGeneration", device, head_dim=16)
    three, two = left_padded(forest()[:3], device), left_padded(forest()[3:5], device)
    expected = [model.generate(**inputs, **LOGITS, max_new_tokens=4) for inputs in (three, two)]
    model.generate(**image_prompt(model), max_new_tokens=2)
    offsets = model.model.rope_deltas  # A stock call that continues the image's cache needs them.
    assert offsets.any()
    for inputs, right in zip((three, two), expected, strict=True):
        text_only = torch.zeros_like(inputs["input_ids"])
        actual = hf.generate(model, **inputs, mm_token_type_ids=text_only, **LOGITS, max_new_tokens=4)
        assert torch.equal(actual.sequences, right.sequences)
        actual, right = torch.stack(actual.logits), torch.stack(right.logits)
        assert (actual - right).norm() <= 1e-4 * right.norm()
    assert model.model.rope_deltas is offsets


def test_positions_skip_padding_when_a_model_discards_position_ids(device):
    model = tiny("Exaone4_5_ForConditionalGeneration", device, head_dim=16)
    check_against_eager(model, left_padded(forest(), device), max_new_tokens=4)


def test_the_model_itself_may_run_during_a_call(device):
    model, inputs = models.build("llama", device), left_padded(forest(), device)
    expected, seen = model(**inputs).logits, []

    def in_another_thread(*_):
        handle.remove()
        with ThreadPoolExecutor(1) as pool:
            seen.append(pool.submit(lambda: model(**inputs).logits).result())

    def in_a_logits_processor(input_ids, scores):
        seen.append(model(**inputs).logits)
        return scores

    right = model.generate(**inputs, **LOGITS, max_new_tokens=2)
    handle = model.model.layers[1].register_forward_pre_hook(in_another_thread)
    ours = hf.generate(model, **inputs, **LOGITS, max_new_tokens=2, logits_processor=[in_a_logits_processor])
    check_logits(ours, right)
    assert len(seen) == 3
    for logits in seen:
        torch.testing.assert_close(logits, expected)


def test_an_exception_leaves_the_model_and_the_document_as_they_were(device):
    model = models.build("llama", device)
    model.set_attn_implementation("sdpa")
    document = hf.prefill(model, tokens(40, 0))
    expected = as_lists(document.generate([tokens(5, 1)], max_new_tokens=4))
    before = model.config.to_dict(), model.generation_config.to_dict(), document._store.pages_used

    def interrupt(*_):
        raise KeyboardInterrupt

    with model.model.layers[1].register_forward_pre_hook(interrupt):
        for call in (
            lambda: document.generate([tokens(5, 1)], max_new_tokens=4),
            lambda: hf.generate(model, tokens(9, 0)[None].to(device), max_new_tokens=4),
            lambda: hf.prefill(model, tokens(9, 0)),
            lambda: hf.verify(model),
        ):
            with pytest.raises(KeyboardInterrupt):
                call()
            assert model.config._attn_implementation == "sdpa"
    assert (model.config.to_dict(), model.generation_config.to_dict(), document._store.pages_used) == before
    assert as_lists(document.generate([tokens(5, 1)], max_new_tokens=4)) == expected


@pytest.mark.parametrize("failing_pass", [1, 2], ids=["prefill", "decode"])
def test_a_failed_call_holds_no_pages_while_its_traceback_lives(device, failing_pass):
    model, passes = models.build("llama", device), itertools.count()  # Pass 0 checks the model.
    document = hf.prefill(model, tokens(40, 0))
    pages = document._store.pages_used

    def fail(*_):
        if next(passes) == failing_pass:
            raise MemoryError

    model.model.norm.register_forward_hook(fail)
    with pytest.raises(MemoryError) as failure:
        document.generate([tokens(50, 1), tokens(60, 2)], max_new_tokens=4)
    assert failure.tb is not None
    assert document._store.pages_used == pages


def test_a_document_gives_back_the_memory_of_a_large_batch(device):
    document = hf.prefill(models.shared("llama", device), tokens(7 * 16, 0))
    document.generate([tokens(50, seed) for seed in range(128)], max_new_tokens=2)
    assert document._store.pages_used == 7
    assert document._store.pages_allocated <= 4 * 7


def test_threads_may_share_a_model_and_a_document(device):
    model = models.shared("llama", device)
    document = hf.prefill(model, tokens(40, 0))

    def answer(seed):
        if seed % 2:
            return as_lists(document.generate([tokens(5, seed)], max_new_tokens=6))
        return as_lists(hf.generate(model, tokens(9, seed)[None].to(device), max_new_tokens=6))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, range(8))) == list(map(answer, range(8)))
    assert model.config._attn_implementation == "eager"


def run_interrupted(function, moment):
    """Raises KeyboardInterrupt at one of the points where Python handles a signal, and counts those points.

    They are the start of a Python function and the return from a built-in one.
    """
    points = 0

    def profile(frame, event, _):
        nonlocal points
        if event in ("call", "c_return"):
            points += 1
            if points == moment:
                raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        function()
    finally:
        sys.setprofile(None)
    return points


@pytest.mark.parametrize("num_beams", [1, 2])
def test_a_document_survives_interrupts_at_random_moments(device, monkeypatch, num_beams):
    # Python drops an exception that is raised while it finalizes a generator. pytest would keep it, and with
    # its frames their sequences.
    monkeypatch.setattr(sys, "unraisablehook", lambda _: None)
    model, text = models.build("llama", device), tokens(40, 0)
    questions, options = (
        [tokens(20, 1), tokens(0, 2), tokens(3, 3)],
        {"max_new_tokens": 3, "num_beams": num_beams},
    )
    expected = [alone(model, torch.cat([text, question]), **options)[0].tolist() for question in questions]
    document = hf.prefill(model, text)
    pages = document._store.pages_used

    def ask():
        return as_lists(document.generate(questions, **options))

    ask()
    points, interrupts = run_interrupted(ask, None), 0
    with ThreadPoolExecutor(1) as other_thread:
        for turn, moment in enumerate(random.Random(num_beams).sample(range(1, points), 60)):
            try:
                run_interrupted(ask, moment)
            except KeyboardInterrupt:
                interrupts += 1
            assert torch.is_grad_enabled()
            assert model.config._attn_implementation == "eager"
            if turn % 10 == 9:  # Another thread would wait forever for a lock that was left held.
                assert other_thread.submit(ask).result(timeout=60) == expected
    assert interrupts > 50
    gc.collect()
    assert document._store.pages_used == pages
    assert alone(model, torch.cat([text, questions[0]]), **options)[0].tolist() == expected[0]


def test_a_dropped_document_frees_its_cache_without_the_garbage_collector(device):
    document = hf.prefill(models.shared("llama", device), tokens(40, 0))
    cache = weakref.ref(document._store)
    gc.disable()
    try:
        document.generate([tokens(5, 1)], max_new_tokens=2)
        del document
        assert cache() is None
    finally:
        gc.enable()
