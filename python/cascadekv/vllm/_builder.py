"""Once a step: from vLLM's description of the batch to plans."""

import torch
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.utils.gpu_sync_debug import gpu_sync_allowed
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder, CommonAttentionMetadata
from vllm.v1.kv_cache_interface import AttentionSpec

import cascadekv

from ._plans import Batch, Planner, Step

_DRAFTS_WITHOUT_A_MODEL = ("ngram", "ngram_gpu", "suffix")
_logger = init_logger("vllm.cascadekv")  # Only names under "vllm" reach its log.


class PlanningBuilder(AttentionMetadataBuilder):
    """Serves a group of layers that share a block table."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        _logger.info_once("Using cascadekv %s for attention.", cascadekv.__version__)
        layers = [vllm_config.compilation_config.static_forward_context[name] for name in layer_names]
        self._planner = Planner((layer.impl.kind for layer in layers), kv_cache_spec.block_size, device)

    @classmethod
    def get_cudagraph_support(
        cls, vllm_config: VllmConfig, kv_cache_spec: AttentionSpec
    ) -> AttentionCGSupport:
        # A draft model may replay a graph with no call of `build` for its size, so with a stale plan.
        drafts = vllm_config.speculative_config
        has_draft_model = drafts is not None and drafts.method not in _DRAFTS_WITHOUT_A_MODEL
        return AttentionCGSupport.NEVER if has_draft_model else cls._cudagraph_support

    def build_for_cudagraph_capture(self, common_attn_metadata: CommonAttentionMetadata) -> object:
        self._planner.expect_capture(
            rows=common_attn_metadata.num_actual_tokens,
            max_requests=self.vllm_config.scheduler_config.max_num_seqs,
            max_pages=common_attn_metadata.block_table_tensor.shape[1],
        )
        return super().build_for_cudagraph_capture(common_attn_metadata)

    def _plan(self, batch: Batch) -> Step:
        with gpu_sync_allowed():
            return self._planner.step(batch)


class CascadeKVBuilder(PlanningBuilder):
    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Step:
        common = common_attn_metadata
        if not isinstance(common.causal, bool):
            raise NotImplementedError("cascadekv.vllm: a step cannot mix causal and non-causal requests")
        batch = Batch(
            block_table=common.block_table_tensor,
            lengths=common.seq_lens,
            max_length=common.max_seq_len,
            query_starts=common.query_start_loc_cpu[: common.num_reqs + 1],
            padded_rows=common.num_actual_tokens,
            causal=common.causal,
        )
        return self._plan(batch)
