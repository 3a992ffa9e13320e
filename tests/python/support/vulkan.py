"""Runs tests that hold their data in torch on Vulkan, where torch has no tensors.

The data stays on the host, and the library's calls are wrapped for the length of a test.
"""

import functools

import cascadekv as ck
import torch
from cascadekv._frameworks.array import strided_view

#: For each call, how many of its leading arguments it writes.
CALLS = {
    "attention": 0,
    "paged_attention": 0,
    "merge_state": 0,
    "merge_states": 0,
    "merge_state_in_place": 2,
    "append_kv": 2,
}


def use_host_arrays(monkeypatch):
    """Each call names the device, and gets the tensors as they are."""
    for name in CALLS:
        monkeypatch.setattr(ck, name, functools.partial(getattr(ck, name), device="vulkan"))


def use_resident_arrays(monkeypatch):
    """Each call gets `Array`s with the strides, offsets and overlaps of the tensors."""
    for name, written in CALLS.items():
        monkeypatch.setattr(ck, name, _on_twins(getattr(ck, name), written))
    monkeypatch.setattr(ck.Plan, "run", _on_twins(ck.Plan.run, 0))


class _Twins:
    def __init__(self):
        self._arrays = {}  # By storage and dtype.

    def of(self, value):
        if isinstance(value, ck.State):
            return ck.State(*map(self.of, value))
        if not isinstance(value, torch.Tensor):
            return value
        if (key := _key(value)) not in self._arrays:
            self._arrays[key] = ck.to_device(_storage(value), "vulkan")
        return strided_view(self._arrays[key], value.shape, value.stride(), value.storage_offset())

    def copy_back(self, value):
        """The whole storage, so that a stray write beside a view shows."""
        for tensor in value if isinstance(value, tuple) else [value]:
            _storage(tensor).copy_(_fetched(self._arrays[_key(tensor)]))


def _key(tensor):
    return tensor.untyped_storage().data_ptr(), tensor.dtype


def _storage(tensor):
    return tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.element_size()], [1], 0)


def _fetched(result):
    if isinstance(result, ck.State):
        return ck.State(*map(_fetched, result))
    assert result.device == "vulkan:0"
    return torch.from_dlpack(ck.to_device(result, "cpu"))


def _on_twins(function, written):
    def call(*arguments, **options):
        twins = _Twins()
        result = function(*map(twins.of, arguments), **{name: twins.of(x) for name, x in options.items()})
        twins.copy_back(tuple(array for array in arguments[:written] if array is not None))
        if (out := options.get("out")) is None:
            return None if result is None else _fetched(result)
        twins.copy_back(out)
        return out

    return call
