"""Shared-prefix attention from an ordinary page table, on CPU, CUDA and Vulkan."""

from . import _core, reference, typing
from ._cache import KVCache, LayerArrays, Step
from ._core import DeviceError, PerformanceWarning, Sequence
from ._frameworks.array import Array, empty, to_device
from ._operations.description import Description, Node
from ._operations.devices import Device, devices, get_num_threads, set_num_threads, synchronize
from ._operations.tables import Level, PageTable, Ragged
from ._operations.trees import Tree
from ._public.append import append_kv
from ._public.attention import Plan, attention, paged_attention, plan
from ._public.merge import merge_state, merge_state_in_place, merge_states
from ._public.tree import tree_attention, tree_attention_backward
from .typing import Capacity, Gradients, State

__version__ = _core.version

__all__ = [
    "Array",
    "Capacity",
    "Description",
    "Device",
    "DeviceError",
    "Gradients",
    "KVCache",
    "LayerArrays",
    "Level",
    "Node",
    "PageTable",
    "PerformanceWarning",
    "Plan",
    "Ragged",
    "Sequence",
    "State",
    "Step",
    "Tree",
    "append_kv",
    "attention",
    "devices",
    "empty",
    "get_num_threads",
    "merge_state",
    "merge_state_in_place",
    "merge_states",
    "paged_attention",
    "plan",
    "reference",
    "set_num_threads",
    "synchronize",
    "to_device",
    "tree_attention",
    "tree_attention_backward",
    "typing",
]
