"""The scales of a float8 cache. Those of a layer are settled with its first token, and never change."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._array import Array, to_device
from .._frameworks import framework_for
from ..typing import Scale

_SMALLEST, _LARGEST = np.finfo(np.float32).smallest_normal, np.finfo(np.float32).max


class Scales:
    """Those of K or of V, for each layer and KV head."""

    def __init__(self, name: str, given: Scale | None, layers: int, kv_heads: int, device: str) -> None:
        self._name, self._device = name, device
        values = self._read("KVCache", 1.0 if given is None else given, (layers,), (layers, kv_heads))
        self._values = np.broadcast_to(
            values.reshape(-1, 1) if values.ndim < 2 else values, (layers, kv_heads)
        ).copy()
        self._for_kernels = [self._upload(row) for row in self._values]
        self._is_settled = [given is not None] * layers

    def for_layer(self, call: str, layer: int, given: Scale | None) -> float | Array:
        """`given` sets the layer's scale if it is not settled, and must otherwise repeat it."""
        if given is not None:
            values = self._read(call, given, self._values.shape[1:])
            if (values != self._values[layer]).any():
                if self._is_settled[layer]:
                    raise ValueError(
                        f"{call}: {self._name} is {values}, but layer {layer} has {self._values[layer]}"
                    )
                return self._upload(values)
        return self._for_kernels[layer]

    def settle(self, layer: int, used: Scale) -> None:
        """`used` came from `for_layer`, and the layer now holds tokens."""
        if not self._is_settled[layer]:
            if used is not self._for_kernels[layer]:
                self._values[layer] = used.numpy() if isinstance(used, Array) else used
                self._for_kernels[layer] = used
            self._is_settled[layer] = True

    def _read(self, call: str, given: Any, *shapes: tuple[int, ...]) -> NDArray[np.float32]:
        framework = framework_for(given.__class__)
        try:
            values: NDArray[Any] = np.asarray(given) if framework is None else framework.to_numpy(given)
        except (TypeError, ValueError):
            values = np.asarray(None)
        if values.dtype.kind not in "fiu":
            raise TypeError(f"{call}: {self._name} is {given!r}, expected a number or a float32 array")
        if values.shape not in ((), *shapes):
            expected = " or ".join(str(list(shape)) for shape in shapes)
            raise ValueError(
                f"{call}: {self._name} has shape {list(values.shape)}, expected a number or {expected}"
            )
        if (wrong := values[~((values >= _SMALLEST) & (values <= _LARGEST))]).size > 0:
            raise ValueError(f"{call}: {self._name} holds {wrong[0]}, expected a finite float32 above 0")
        return values.astype(np.float32)

    def _upload(self, values: NDArray[np.float32]) -> float | Array:
        first = values.flat[0]
        return float(first) if (values == first).all() else to_device(values, self._device)
