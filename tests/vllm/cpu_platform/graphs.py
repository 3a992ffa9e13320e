"""A stand-in for CUDA graphs on the CPU, so that vLLM's own code pads, captures and replays decode steps.

A capture records torch's operators with their tensors, and a replay runs them on the same tensors. The
attention operators get the forward context of the capture, and so the plans that they had then.
"""

import sys
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vllm import forward_context
from vllm.compilation.cuda_graph import CUDAGraphWrapper
from vllm.config import CUDAGraphMode
from vllm.v1.worker.workspace import init_workspace_manager


class Graph(TorchDispatchMode):
    #: Of all graphs.
    replays = 0

    def __init__(self):
        super().__init__()
        self._calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self._calls.append((forward_context._forward_context, operator, args, kwargs or {}, result))
        return result

    def replay(self):
        Graph.replays += 1
        for context, operator, args, kwargs, result in self._calls:
            with forward_context.override_forward_context(context):
                again = operator(*args, **kwargs)
            for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def capture(worker):
    """What a GPU worker does at start-up."""
    init_workspace_manager(worker.device)
    runner = worker.model_runner
    manager = getattr(runner, "cudagraph_manager", None)
    if manager is None:  # The older model runner.
        runner.model = CUDAGraphWrapper(runner.model, runner.vllm_config, CUDAGraphMode.FULL)
    module = sys.modules[type(manager).__module__ if manager else "vllm.v1.worker.gpu_model_runner"]
    with (
        mock.patch("torch.cuda.CUDAGraph", Graph),
        mock.patch("torch.cuda.graph", lambda graph, *pool, **stream: graph),
        mock.patch("torch.accelerator.get_memory_info", return_value=(0, 0)),
        mock.patch("vllm.compilation.cuda_graph.weak_ref_tensors", lambda tensors: tensors),
        mock.patch("vllm.compilation.cuda_graph.current_stream"),
        mock.patch.object(module, "current_stream", create=True),
        mock.patch.object(module, "graph_capture", return_value=mock.MagicMock()),
    ):
        runner.capture_model()
