"""What a forward pass reads on the host. A replayed graph or a compiled copy would miss a change in it."""

import inspect
import itertools
import operator
import types
import warnings
import weakref
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from cascadekv import PerformanceWarning

from . import _internals
from ._forward import autocast_dtype
from ._model import Model

_PLAIN = {type(None), bool, int, float, str, bytes, torch.dtype, torch.device}
_CODE = (type, types.FunctionType, types.MethodType, types.ModuleType)
#: How far to follow containers and objects from a module's attribute.
_DEPTH = 5

_warned = weakref.WeakKeyDictionary[torch.nn.Module, set[str]]()


class PythonState:
    """Every attribute of every module. A tensor counts by its address and shape, and not by its values."""

    def __init__(self, model: Model) -> None:
        self._entries = _Walk(model).entries

    def describes(self, model: Model) -> bool:
        return _Walk(model).entries == self._entries


class WatchedState(PythonState):
    """Far quicker to check: it holds the model's objects and their memory, and compares identities."""

    def __init__(self, model: Model) -> None:
        self._walk = _Walk(model)
        self._entries = self._walk.entries
        self._objects = list(itertools.chain(*self._walk.containers))
        self._memory = [tensor.untyped_storage() for tensor in self._walk.tensors]
        self._outline = self._read_outline(model)

    def describes(self, model: Model) -> bool:
        is_untouched = self._read_outline(model) == self._outline and all(
            map(operator.is_, itertools.chain(*self._walk.containers), self._objects)
        )
        return is_untouched or super().describes(model)

    def _read_outline(self, model: Model) -> list[Any]:
        walk = self._walk
        return [
            _settings(model),
            list(map(len, walk.containers)),
            list(map(type, walk.modules)),
            [kind.forward for kind in walk.classes],
            list(map(_tensor_entry, walk.tensors)),
            [array.tobytes() for array in walk.arrays],
        ]


class _Walk:
    """`entries` describes the model by value. The other lists are the live objects that it was read from."""

    def __init__(self, model: Model) -> None:
        self.modules: list[torch.nn.Module] = list(model.module.modules())
        self.classes = list(dict.fromkeys(type(module) for module in self.modules))
        self.containers: list[Collection[Any]] = []
        self.tensors: list[torch.Tensor] = []
        self.arrays: list[Any] = []
        self.entries: list[Any] = [_settings(model), *map(type, self.modules)]
        self._seen = set(map(id, self.modules))
        for module in self.modules:
            self._add(vars(module), _DEPTH)
        for kind in self.classes:
            self._add_class(kind)

    def _add(self, value: Any, depth: int) -> None:
        if isinstance(value, dict):
            self.entries += value.keys()
            self._add_items(value.values(), depth)
        elif isinstance(value, (list, tuple, set, frozenset)):
            self._add_items(value, depth)
        elif isinstance(value, torch.Tensor) and value.layout == torch.strided:
            self.tensors += (parts := _internals.plain_tensors(value))
            self.entries += map(_tensor_entry, parts)
        elif isinstance(value, (np.ndarray, np.generic)):
            self.arrays.append(value)
            self.entries.append(value.tobytes())
        elif isinstance(value, _CODE):
            self.entries.append(value)
        else:
            self.entries.append(id(value))
            if id(value) not in self._seen:
                self._seen.add(id(value))
                self._add(getattr(value, "__dict__", ()), depth)

    def _add_items(self, items: Collection[Any], depth: int) -> None:
        self.containers.append(items)
        self.entries.append(len(items))
        for item in items if depth > 0 else ():
            if type(item) in _PLAIN:
                self.entries.append(item)
            else:
                self._add(item, depth - 1)

    def _add_class(self, kind: type[torch.nn.Module]) -> None:
        """Its own attributes, and the globals that its methods name, which is what a patch replaces."""
        values = [kind.forward, *vars(kind).values()]
        methods = [inspect.unwrap(value) for value in values if isinstance(value, types.FunctionType)]
        scopes: dict[int, Mapping[str, Any]] = {id(kind): vars(kind)}
        for method in methods:
            if isinstance(method, types.FunctionType):
                values += map(method.__globals__.get, method.__code__.co_names)
                scopes[id(method.__globals__)] = method.__globals__
        self.containers += (scope.values() for scope in scopes.values())
        self._add([v for v in values if type(v) in _PLAIN or isinstance(v, (*_CODE, torch.Tensor))], 1)


def _settings(model: Model) -> tuple[Any, ...]:
    matmul = torch.backends.cuda.matmul
    return (
        autocast_dtype(model.device),
        _internals.has_global_hooks(),
        torch.are_deterministic_algorithms_enabled(),
        matmul.fp32_precision,
        matmul.allow_bf16_reduced_precision_reduction,
        matmul.allow_fp16_reduced_precision_reduction,
    )


def _tensor_entry(tensor: torch.Tensor) -> tuple[Any, ...]:
    shape = tensor.shape
    value = repr(tensor.item()) if not shape and tensor.is_cpu else None  # A GPU kernel takes it by value.
    return tensor.data_ptr(), shape, tensor.stride(), tensor.dtype, value


def foreign_code(model: Model) -> str | None:
    """Names code that was attached to the model. It may do anything, so it has to run in every pass."""
    if _internals.has_global_hooks():
        return "a global forward hook is registered"
    for name, module in model.module.named_modules():
        if _internals.has_hooks(module):
            return f"{name or 'it'} has a forward hook"
        if _internals.has_replaced_forward(module) and not _internals.is_compiled(module):
            return f"{name or 'it'} has a replaced forward"
    return None


def warn_once(call: str, module: torch.nn.Module, loss: str, cause: str) -> None:
    message = f"{type(module).__name__} runs without {loss}: {cause}"
    if message not in (said := _warned.setdefault(module, set())):
        said.add(message)
        warnings.warn(f"{call}: {message}", PerformanceWarning, stacklevel=2)
