"""Seeded test data, held as torch tensors on the device under test, or for Vulkan on the host."""

import functools
import math

import cascadekv as ck
import numpy as np
import torch

DTYPES = ("float16", "bfloat16", "float32")
POOL_SIZE = 8_388_593  # A prime, so that no two rows of a tensor larger than the pool are equal.


@functools.cache
def _pool(device):
    return torch.from_numpy(np.random.default_rng(0).standard_normal(POOL_SIZE, np.float32)).to(device)


def torch_dtype(dtype):
    return getattr(torch, dtype) if isinstance(dtype, str) else dtype


class Data:
    def __init__(self, device, seed):
        self.device = device
        self.torch_device = "cpu" if device == "vulkan" else device
        self.rng = np.random.default_rng(seed)
        self._cursor = int(self.rng.integers(POOL_SIZE))

    def normal(self, *shape, dtype="float16"):
        """A new unit-normal tensor, copied from the next slices of one pool."""
        result = torch.empty(shape, dtype=torch_dtype(dtype), device=self.torch_device)
        rest = result.view(-1)
        while len(rest):
            piece = _pool(self.torch_device)[self._cursor : self._cursor + len(rest)]
            rest[: len(piece)] = piece
            rest = rest[len(piece) :]
            self._cursor = (self._cursor + len(piece)) % POOL_SIZE
        return result

    def dense(self, rows=5, tokens=200, heads=(8, 2), dim=128, dtype="float16", batch=()):
        """`q`, `k` and `v` for `attention`."""
        q = self.normal(*batch, rows, heads[0], dim, dtype=dtype)
        return q, *(self.normal(*batch, tokens, heads[1], dim, dtype=dtype) for _ in "kv")

    def state(self, *shape, dtype="float16"):
        """Unit-normal outputs, with LSEs uniform in [-10, 10]."""
        lse = self.tensor(self.rng.uniform(-10, 10, shape[:-1]), "float32")
        return ck.State(self.normal(*shape, dtype=dtype), lse)

    def slopes(self, heads):
        """ALiBi's usual ones."""
        return self.tensor(2.0 ** (-8 * np.arange(1, heads + 1) / heads), "float32")

    def flags(self, *shape, chance=0.7):
        return self.tensor(self.rng.random(shape) < chance)

    def tensor(self, values, dtype=None):
        return torch.tensor(values, dtype=torch_dtype(dtype)).to(self.torch_device)

    def full(self, shape, value, dtype="float16"):
        return torch.full(tuple(shape), value, dtype=torch_dtype(dtype), device=self.torch_device)

    def nan_state(self, shape, dtype="float16"):
        """An `out=` in which whatever is left unwritten shows."""
        return ck.State(self.full(shape, math.nan, dtype), self.full(shape[:-1], math.nan, "float32"))

    def choice(self, *options):
        return options[self.rng.integers(len(options))]


def to_layout(k, v, layout):
    """Contiguous caches in `layout`, from `[..., tokens, kv_heads, dim]`."""
    if layout != "NHD":
        k, v = k.transpose(-3, -2), v.transpose(-3, -2)
    if layout == "packed4":
        k, v = k.unflatten(-1, (-1, 4)).transpose(-3, -2), v.unflatten(-1, (-1, 4))
    return k.contiguous(), v.contiguous()
