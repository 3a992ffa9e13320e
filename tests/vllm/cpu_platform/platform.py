"""vLLM's CPU platform, changed to need no triton-cpu, and to select back ends and schedule as on CUDA."""

import sys
import tempfile
import uuid
from pathlib import Path
from unittest import mock

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability
from vllm.utils import network_utils
from vllm.v1.attention.backends.registry import AttentionBackendEnum

# The ranks of vLLM 0.26 would meet at a TCP store, which listens on every interface.
network_utils.get_distributed_init_method = lambda ip, port: f"file://{tempfile.gettempdir()}/{uuid.uuid4()}"


class Platform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        torch.ops.load_library(Path(sys.prefix, "lib", "vllm_operators.so"))

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        from vllm.triton_utils import HAS_TRITON

        return not HAS_TRITON

    @classmethod
    def check_and_update_config(cls, vllm_config):
        graphs, scheduler = vllm_config.compilation_config, vllm_config.scheduler_config
        kept = graphs.cudagraph_capture_sizes, scheduler.async_scheduling
        with mock.patch("vllm.triton_utils.HAS_TRITON", True):
            super().check_and_update_config(vllm_config)
        graphs.cudagraph_capture_sizes, scheduler.async_scheduling = kept

    @classmethod
    def support_static_graph_mode(cls):
        return True  # See graphs.py.

    @classmethod
    def graph_pool_handle(cls):
        return 0, 0

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        if selected_backend != AttentionBackendEnum.CUSTOM:
            return super().get_attn_backend_cls(selected_backend, attn_selector_config, num_heads)
        backend = selected_backend.get_class()
        options = attn_selector_config._asdict()
        if reasons := backend.validate_configuration(device_capability=DeviceCapability(9, 0), **options):
            raise ValueError(f"{selected_backend} is not valid for this configuration: {reasons}")
        return ".".join(backend.full_cls_name())
