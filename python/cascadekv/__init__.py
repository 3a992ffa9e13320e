"""Shared-prefix attention from an ordinary page table, on CPU, CUDA and Vulkan."""

from . import _core, reference
from ._append import append_kv
from ._array import Array, empty, to_device
from ._attention import Plan, attention, paged_attention, plan
from ._cache import KVCache, Sequence, Step
from ._core import DeviceError
from ._description import Description, Node
from ._devices import Device, devices, get_num_threads, set_num_threads, synchronize
from ._merge import merge_state, merge_state_in_place, merge_states
from ._tables import Level, PageTable
from .typing import Capacity, State

__version__ = _core.version

__all__ = [
    "Array",
    "Capacity",
    "Description",
    "Device",
    "DeviceError",
    "KVCache",
    "Level",
    "Node",
    "PageTable",
    "Plan",
    "Sequence",
    "State",
    "Step",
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
]
