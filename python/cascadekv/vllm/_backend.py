"""What the back end tells vLLM that it can do. vLLM's defaults decline whatever is not claimed here."""

from typing import Any, ClassVar

import torch
from vllm.config import get_current_vllm_config
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import AttentionBackend, MultipleOf

from ._attention import FLOAT8_NAMES, CascadeKVImpl
from ._builder import CascadeKVBuilder

_MAX_HEAD_SIZE = 512


class CommonBackend(AttentionBackend):
    """What holds for latent attention too."""

    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # vLLM looks the name up in its registry.

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[MultipleOf]:
        return [MultipleOf(16)]

    @classmethod
    def supports_compute_capability(cls, capability: DeviceCapability) -> bool:
        return bool(capability.major >= 8)

    @classmethod
    def supports_kv_connector(cls) -> bool:
        return False

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *others: Any, **named: Any
    ) -> str | None:
        """The reason to decline what vLLM has no check of its own for, in one release or both."""
        config = get_current_vllm_config()
        if kv_cache_dtype in ("float16", "bfloat16") and getattr(torch, kv_cache_dtype) != dtype:
            return f"a {kv_cache_dtype} cache for a {dtype} model not supported"
        if config.parallel_config.decode_context_parallel_size > 1:
            return "decode context parallelism not supported"
        if config.parallel_config.use_ubatching:
            return "microbatches (dual-batch overlap) not supported"
        if config.cache_config.kv_sharing_fast_prefill:
            return "kv_sharing_fast_prefill not supported"
        if config.model_config.is_diffusion:
            return "diffusion models not supported"
        if config.model_config.rswa_window is not None:
            return "reference sliding windows not supported"
        return None


class CascadeKVBackend(CommonBackend):
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", *FLOAT8_NAMES]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_impl_cls() -> type:
        return CascadeKVImpl

    @staticmethod
    def get_builder_cls() -> type:
        return CascadeKVBuilder

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= _MAX_HEAD_SIZE

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    # Only vLLM 0.26 asks for the layout. These answers are the later release's default.

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, cache_dtype_str: str = "auto"
    ) -> tuple[int, ...]:
        return num_blocks, num_kv_heads, block_size, 2 * head_size

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        return (1, 0, 3, 2, 4) if include_num_layers_dimension else (0, 2, 1, 3)
