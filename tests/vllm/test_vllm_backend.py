"""What the back end declines, and what no small model reaches."""

from types import SimpleNamespace

import cascadekv
import cascadekv.vllm
import pytest
import torch
from engines import IS_OLD_RELEASE, OPTIONS, OURS, generate
from vllm import EngineArgs
from vllm.config import set_current_vllm_config
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.attention.selector import AttentionSelectorConfig

CUSTOM = AttentionBackendEnum.CUSTOM
only_new = pytest.mark.skipif(IS_OLD_RELEASE, reason="vLLM 0.26 does not ask")


@pytest.fixture
def config(tiny):
    config = EngineArgs(tiny("llama"), skip_tokenizer_init=True, **OPTIONS).create_engine_config()
    with set_current_vllm_config(config):
        yield config


def reasons(capability=(9, 0), **changes):
    asked = AttentionSelectorConfig(128, torch.bfloat16, "auto", 16)._replace(**changes)._asdict()
    return "; ".join(
        CUSTOM.get_class().validate_configuration(device_capability=DeviceCapability(*capability), **asked)
    )


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"use_batch_invariant": True}, "batch invariance"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype"),
        ({"kv_cache_dtype": "fp8_per_token_head"}, "kv_cache_dtype"),
        ({"kv_cache_dtype": "float16"}, "a float16 cache for a torch.bfloat16 model"),
        ({"head_size": 520}, "head_size"),
        ({"block_size": 24}, "block_size"),
        ({"capability": (7, 5)}, "compute capability"),
        ({"attn_type": "encoder_only"}, "encoder_only"),
        ({"attn_type": "encoder_decoder"}, "encoder_decoder"),
        ({"use_mm_prefix": True}, "multimodal"),
        ({"use_sparse": True}, "sparse"),
        ({"use_kv_connector": True}, "KV connector"),
        ({"use_pcp": True}, "PCP"),
        pytest.param({"use_adaptive_verification": True}, "adaptive verification", marks=only_new),
    ],
    ids=str,
)
def test_vllms_checks_decline(config, changes, reason):
    assert reasons() == ""
    assert reason in reasons(**changes)


@pytest.mark.parametrize(
    ("part", "name", "value", "reason"),
    [
        ("parallel_config", "decode_context_parallel_size", 2, "decode context"),
        ("parallel_config", "use_ubatching", True, "dual-batch"),
        ("cache_config", "kv_sharing_fast_prefill", True, "kv_sharing_fast_prefill"),
        ("model_config", "is_diffusion", True, "diffusion"),
        ("model_config", "rswa_window", 64, "reference sliding"),
    ],
)
def test_the_combination_check_declines(config, monkeypatch, part, name, value, reason):
    monkeypatch.setattr(type(getattr(config, part)), name, property(lambda self: value))
    assert reason in reasons()


def test_an_engine_does_not_start_with_what_is_declined(tiny):
    with pytest.raises(ValueError, match="kv_cache_dtype not supported"):
        generate(tiny("llama"), OURS, kv_cache_dtype="fp8_e5m2")


def test_another_plug_in_keeps_the_name(config):
    register_backend(CUSTOM, "another.Backend")
    cascadekv.vllm.register()
    assert CUSTOM.get_path() == "another.Backend"
    CUSTOM.clear_override()
    cascadekv.vllm.register()
    assert CUSTOM.get_path() == "cascadekv.vllm.Backend"


@pytest.mark.parametrize(
    ("method", "support"), [("ngram", "UNIFORM_BATCH"), ("eagle", "NEVER"), ("mtp", "NEVER")]
)
def test_full_graphs_are_declined_beside_a_draft_model(config, method, support):
    config.speculative_config = SimpleNamespace(method=method)
    assert (
        CUSTOM.get_class().get_builder_cls().get_cudagraph_support(config, None)
        == AttentionCGSupport[support]
    )


class Layer:
    """Four query heads on two KV heads, with a batch of two requests that share a page."""

    def __init__(self, config, **options):
        torch.manual_seed(0)
        self.config, self.impl = config, CUSTOM.get_class().get_impl_cls()(4, 64, 0.1, 2, **options)
        self.q, self.k, self.v = torch.randn(8, 4, 64), *torch.randn(2, 48, 2, 64)
        self.table = torch.tensor([[2, 0], [2, 1]]), torch.tensor([20, 32])

    def builder(self):
        self.config.compilation_config.static_forward_context["layer"] = self
        spec = SimpleNamespace(block_size=16)
        return CUSTOM.get_class().get_builder_cls()(spec, ["layer"], self.config, self.q.device)

    def attend(self, cache, causal=True):
        starts, slots = torch.tensor([0, 3, 8]), torch.arange(48)
        batch = CommonAttentionMetadata(
            starts, starts, self.table[1], 2, 8, 5, 32, self.table[0], slots, causal
        )
        step = self.builder().build(0, batch)
        with torch.inference_mode():
            self.impl.do_kv_cache_update(self, self.k, self.v, cache, slots)
            return self.impl.forward(self, self.q, None, None, cache, step, torch.empty_like(self.q))

    def expect(self, k, v, **options):
        table = cascadekv.PageTable.from_block_table(*self.table, 16)
        pages = (x.unflatten(0, (3, 16)) for x in (k, v))
        out = cascadekv.reference.paged_attention(self.q, *pages, table, q_lens=[3, 5], scale=0.1, **options)
        return torch.from_numpy(out).float()


@pytest.mark.parametrize("causal", [True, False])
def test_sinks_in_causal_and_non_causal_steps(config, causal):
    sinks = torch.nn.Parameter(torch.arange(4.0, dtype=torch.bfloat16), requires_grad=False)
    layer = Layer(config, sinks=sinks)
    out = layer.attend(torch.zeros(3, 2, 16, 128), causal)
    torch.testing.assert_close(out, layer.expect(layer.k, layer.v, causal=causal, sinks=sinks.float()))


@pytest.mark.parametrize("scale", [0.02, [0.02], [0.02, 0.001]], ids=str)
def test_float8_scales_for_the_layer_or_for_each_head(config, scale):
    layer = Layer(config, kv_cache_dtype="fp8_e4m3")
    layer._k_scale, layer._v_scale = torch.tensor(scale), 2 * torch.tensor(scale)
    scales = layer._k_scale.reshape(-1, 1), layer._v_scale.reshape(-1, 1)
    k, v = (
        (x / s).clamp(-448, 448).to(torch.float8_e4m3fn).float() * s
        for x, s in zip((layer.k, layer.v), scales, strict=True)
    )
    out = layer.attend(torch.zeros(3, 2, 16, 128, dtype=torch.uint8))
    torch.testing.assert_close(out, layer.expect(k, v, causal=True))


@pytest.mark.parametrize(
    ("options", "causal", "message"),
    [({}, torch.tensor([True, False]), "cannot mix"), ({"alibi_slopes": [0.1] * 4}, False, "ALiBi needs")],
)
def test_a_step_that_would_be_wrong_raises(config, options, causal, message):
    with pytest.raises(NotImplementedError, match=message):
        Layer(config, **options).attend(torch.zeros(3, 2, 16, 128), causal)


def test_the_pass_that_measures_memory_reserves_the_workspace(config):
    layer = Layer(config)
    assert not layer.impl.forward(
        layer, layer.q, None, None, torch.empty(0), None, torch.ones(8, 4, 64)
    ).any()
    assert layer.impl._reserve.describe().partial_states >= 4 * OPTIONS["max_num_batched_tokens"]
