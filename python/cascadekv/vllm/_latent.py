"""Latent attention (MLA). Only decodes come here: vLLM expands a prompt's keys and attends itself."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
)
from vllm.v1.attention.backend import AttentionCGSupport, AttentionLayer

import cascadekv

from ._backend import CommonBackend
from ._builder import PlanningBuilder
from ._plans import Batch, LayerKind, Step
from ._workspace import reserve_workspace


@dataclass
class Decodes(MLACommonDecodeMetadata):
    step: Step


class CascadeKVLatentBuilder(PlanningBuilder, MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE

    def _build_decode(
        self,
        *,
        block_table_tensor: torch.Tensor,
        seq_lens_device: torch.Tensor,
        max_seq_len: int,
        query_start_loc_cpu: torch.Tensor,
        num_decode_tokens: int,
        **others: Any,
    ) -> Decodes:
        batch = Batch(
            block_table_tensor,
            seq_lens_device,
            max_seq_len,
            query_start_loc_cpu,
            num_decode_tokens,
            causal=True,
        )
        fields = {"block_table": block_table_tensor, "seq_lens": seq_lens_device, "dcp_tot_seq_lens": None}
        return Decodes(**fields, step=self._plan(batch))


class CascadeKVLatentImpl(MLACommonImpl):
    """One layer. Its cache is `[pages, page_size, latent and rotary channels]`, and V is the latent ones."""

    supports_pcp = False

    def __init__(
        self,
        *,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        logits_soft_cap: float | None,
        **others: Any,
    ) -> None:
        if alibi_slopes or sliding_window or logits_soft_cap:
            raise NotImplementedError("cascadekv.vllm: latent attention takes no ALiBi, window or soft cap")
        super().__init__(alibi_slopes=None, sliding_window=None, logits_soft_cap=None, **others)
        self.supports_quant_query_input = False
        dtype = torch.get_default_dtype()
        self.kind = LayerKind(self.num_heads, 1, self.head_size, dtype, dtype, v_head_dim=self.kv_lora_rank)
        config = get_current_vllm_config()
        self._device, self._max_rows = config.device_config.device, config.scheduler_config.max_num_seqs
        self._reserve: cascadekv.Plan | None = None

    def reserve_workspace(self) -> None:
        self._reserve = reserve_workspace(self.kind, self._device, self._max_rows)

    def do_kv_cache_update(
        self,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
        *float8_arguments: Any,
        **float8_options: Any,
    ) -> None:
        if kv_cache.numel() > 0:
            slots = slot_mapping.flatten()
            keys = torch.cat([kv_c_normed[: len(slots), None], k_pe[: len(slots)]], dim=-1)
            cascadekv.append_kv(kv_cache.unsqueeze(2), None, keys, None, slots)

    def forward_mqa(
        self,
        q: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: MLACommonMetadata,
        layer: AttentionLayer,
    ) -> tuple[torch.Tensor, None]:
        q = torch.cat(q, dim=-1) if isinstance(q, tuple) else q
        step, pages = attn_metadata.decode.step, kv_c_and_k_pe_cache.unsqueeze(2)
        out = q.new_zeros(len(q), self.num_heads, self.kv_lora_rank)
        values = pages[..., : self.kv_lora_rank]
        step.plans[self.kind].run(q[: step.rows], pages, values, out=out[: step.rows], scale=self.scale)
        return out, None


class CascadeKVLatentBackend(CommonBackend, MLACommonBackend):
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16"]

    @staticmethod
    def get_impl_cls() -> type:
        return CascadeKVLatentImpl

    @staticmethod
    def get_builder_cls() -> type:
        return CascadeKVLatentBuilder
