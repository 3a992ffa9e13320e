"""ggml's Vulkan flash attention, called in the shared libraries of a llama.cpp build.

It has no pages. Requests either get a dense cache each, or share one in which a mask picks out their tokens.
"""

import ctypes
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..cell import Cell
from ..contest import layer_count
from ..tables import Table
from .contender import Contender

_FLOAT32, _FLOAT16 = 0, 1
_FLOAT32_SUMS = 10
_KEY_PADDING = 256  # As llama.cpp pads its cache, which lets the kernel skip bounds checks.
_CONTEXT_BYTES = 1 << 24
#: One layer's K and V. Each must fit in a single Vulkan buffer.
_LARGEST_CACHE_BYTES = 3e9


class _ContextOptions(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_size_t), ("buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))


_HANDLE, _INT, _SIZE, _REAL = ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t, ctypes.c_float
_SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "init": (_HANDLE, [_ContextOptions]),
    "free": (None, [_HANDLE]),
    "version": (ctypes.c_char_p, []),
    "new_graph": (_HANDLE, [_HANDLE]),
    "new_tensor_4d": (_HANDLE, [_HANDLE, _INT, *[ctypes.c_int64] * 4]),
    "flash_attn_ext": (_HANDLE, [*[_HANDLE] * 5, *[_REAL] * 3]),
    "flash_attn_ext_set_prec": (None, [_HANDLE, _INT]),
    "build_forward_expand": (None, [_HANDLE, _HANDLE]),
    "backend_alloc_ctx_tensors": (_HANDLE, [_HANDLE, _HANDLE]),
    "backend_buffer_free": (None, [_HANDLE]),
    "backend_tensor_set": (None, [_HANDLE, _HANDLE, _SIZE, _SIZE]),
    "backend_tensor_get": (None, [_HANDLE, _HANDLE, _SIZE, _SIZE]),
    "backend_graph_compute": (_INT, [_HANDLE, _HANDLE]),
}


class Streams(NamedTuple):
    """Dense caches, each with the queries that attend to it."""

    slots: NDArray[np.int64]
    """`[streams, keys]`: where in the cell's pool each key is."""
    visible: NDArray[np.bool_]
    """`[streams, queries, keys]`"""


def private(cell: Cell) -> Streams:
    flat, q_len = cell.tables.flat, cell.workload.q_len
    keys = _padded(int(flat.lengths.max()))
    # The padding repeats keys, so that it holds finite values.
    slots = np.stack([np.resize(_slots(flat, request), keys) for request in range(len(flat.lengths))])
    ends = flat.lengths[:, None] - q_len + 1 + np.arange(q_len)
    return Streams(slots, np.arange(keys) < ends[..., None])


def unified(cell: Cell) -> Streams:
    q_len = cell.workload.q_len
    nodes = [(level, node) for level in cell.tables.levels for node in range(len(level.lengths))]
    slots = np.concatenate([_slots(level, node) for level, node in nodes])
    visible = np.zeros((cell.workload.rows, _padded(len(slots))), bool)
    end = 0
    for level, node in nodes:
        begin, end = end, end + int(level.lengths[node])
        rows = slice(level.row_indptr[node], level.row_indptr[node + 1])
        visible[rows, begin:end] = True
        if level is cell.tables.levels[-1]:
            visible[rows, end - q_len : end] = np.tri(q_len, dtype=bool)
    return Streams(np.resize(slots, visible.shape[1])[None], visible[None])


def _padded(keys: int) -> int:
    return math.ceil(keys / _KEY_PADDING) * _KEY_PADDING


def _slots(table: Table, entry: int) -> NDArray[np.int64]:
    whole_pages = table.pages(entry).astype(np.int64)[:, None] * table.page_size + np.arange(table.page_size)
    return whole_pages.ravel()[: table.lengths[entry]]


class Ggml:
    def __init__(self, folder: Path) -> None:
        base = ctypes.CDLL(str(_library(folder, "ggml-base")), ctypes.RTLD_GLOBAL)
        self._functions = {name: getattr(base, f"ggml_{name}") for name in _SIGNATURES}
        for name, (result, parameters) in _SIGNATURES.items():
            self._functions[name].restype, self._functions[name].argtypes = result, parameters
        open_device = ctypes.CDLL(str(_library(folder, "ggml-vulkan"))).ggml_backend_vk_init
        open_device.restype, open_device.argtypes = _HANDLE, [_SIZE]
        self._backend = open_device(0)
        self.version: str = self._call("version").decode()

    def contender(self, cell: Cell, arrange: Callable[[Cell], Streams]) -> Contender | None:
        """None if the caches are too large for it."""
        streams, workload = arrange(cell), cell.workload
        cache_bytes = streams.slots.size * workload.kv_heads * workload.dim * 4
        if cache_bytes > _LARGEST_CACHE_BYTES:
            return None
        layers = layer_count(cache_bytes, "vulkan")
        # Every tensor is [streams, heads, tokens, dim], but the result has its heads after its tokens.
        slots = torch.from_numpy(streams.slots).to(cell.device)
        k, v = (pool.flatten(0, 1)[slots].transpose(1, 2) for pool in cell.kv[0].unbind(1))
        q = cell.q.view(len(slots), -1, *cell.q.shape[1:]).transpose(1, 2).float()
        mask = torch.where(torch.from_numpy(streams.visible).to(cell.device), 0, -math.inf).half()[:, None]
        q, k, v, mask = (tensor.contiguous().cpu() for tensor in (q, k, v, mask))

        context = self._call("init", _ContextOptions(_CONTEXT_BYTES, None, True))
        inputs: dict[int, torch.Tensor] = {}

        def declare(tensor: torch.Tensor) -> int:
            dtype = _FLOAT32 if tensor.dtype == torch.float32 else _FLOAT16
            handle: int = self._call("new_tensor_4d", context, dtype, *reversed(tensor.shape))
            inputs[handle] = tensor
            return handle

        graph, queries, hidden = self._call("new_graph", context), declare(q), declare(mask)
        for _ in range(layers):
            operands = queries, declare(k), declare(v), hidden
            result = self._call("flash_attn_ext", context, *operands, workload.dim**-0.5, 0, 0)
            self._call("flash_attn_ext_set_prec", result, _FLOAT32_SUMS)
            self._call("build_forward_expand", graph, result)
        buffer = self._call("backend_alloc_ctx_tensors", context, self._backend)
        if not buffer:
            self._call("free", context)
            raise MemoryError(f"ggml could not allocate {layers} layers of {cache_bytes} bytes")
        for handle, tensor in inputs.items():
            self._call("backend_tensor_set", handle, tensor.data_ptr(), 0, tensor.nbytes)

        def run() -> None:
            if status := self._call("backend_graph_compute", self._backend, graph):
                raise RuntimeError(f"ggml's graph failed with status {status}")

        def output() -> torch.Tensor:
            out = torch.empty(cell.q.shape)
            self._call("backend_tensor_get", result, out.data_ptr(), 0, out.nbytes)
            return out

        def close() -> None:
            self._call("backend_buffer_free", buffer)
            self._call("free", context)

        return Contender(layers, run, output, close)

    def _call(self, name: str, *arguments: object) -> Any:
        return self._functions[name](*arguments)


def _library(folder: Path, name: str) -> Path:
    found = sorted(folder.glob(f"lib{name}.so*"))
    if not found:
        raise FileNotFoundError(f"{folder} has no lib{name}.so")
    return found[0]
