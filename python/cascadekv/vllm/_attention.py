"""Once a layer: store the new keys and values, and attend."""

from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import AttentionImpl, AttentionLayer, AttentionType

import cascadekv

from ._plans import LayerKind, Step
from ._workspace import reserve_workspace

FLOAT8_NAMES = ("fp8", "fp8_e4m3")


class CascadeKVImpl(AttentionImpl):
    """One layer. Its cache is `[pages, kv_heads, page_size, K and V side by side]`, with any strides."""

    supports_dcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
    ) -> None:
        # vLLM reads these attributes.
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype, self.sinks = float(scale), kv_cache_dtype, sinks

        # While vLLM constructs a model, torch's default dtype and device are the model's.
        dtype = torch.get_default_dtype()
        kv_dtype = torch.float8_e4m3fn if kv_cache_dtype in FLOAT8_NAMES else dtype
        self.kind = LayerKind(num_heads, num_kv_heads, head_size, dtype, kv_dtype, sliding_window)
        self._softcap = logits_soft_cap or None
        self._slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        self._max_rows = get_current_vllm_config().scheduler_config.max_num_batched_tokens
        self._reserve: cascadekv.Plan | None = None

    def do_kv_cache_update(
        self,
        layer: AttentionLayer,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        if kv_cache.numel() > 0:
            tokens = len(slot_mapping)  # Keys may be padded further than slots.
            k_pages, v_pages = self._pages(kv_cache)
            cascadekv.append_kv(
                k_pages,
                v_pages,
                key[:tokens],
                value[:tokens],
                slot_mapping,
                layout="HND",
                **self._scales(layer),
            )

    def forward(
        self,
        layer: AttentionLayer,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Step | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("cascadekv.vllm: the output cannot be quantized")
        if attn_metadata is None:  # A dummy pass. The one before there is a cache measures memory.
            if kv_cache.numel() == 0:
                self._reserve = reserve_workspace(self.kind, query.device, self._max_rows)
            return output.zero_()
        if self._slopes is not None and not attn_metadata.causal:
            raise NotImplementedError("cascadekv.vllm: ALiBi needs a causal step")
        rows = attn_metadata.rows
        attn_metadata.plans[self.kind].run(
            query[:rows],
            *self._pages(kv_cache),
            out=output[:rows],
            layout="HND",
            scale=self.scale,
            softcap=self._softcap,
            sinks=self.sinks,
            alibi_slopes=self._slopes,
            **self._scales(layer),
        )
        return output

    def _pages(self, kv_cache: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        pages = kv_cache.view(torch.float8_e4m3fn) if kv_cache.dtype == torch.uint8 else kv_cache
        return pages[..., : self.head_size], pages[..., self.head_size :]

    def _scales(self, layer: AttentionLayer) -> dict[str, Any]:
        """Tensors and not numbers, so that a graph follows vLLM's changes to them."""
        if self.kind.kv_dtype != torch.float8_e4m3fn:
            return {}
        return {"k_scale": layer._k_scale.squeeze(), "v_scale": layer._v_scale.squeeze()}
