"""Moves test data into and out of each kind of array. JAX, CuPy and ml_dtypes are imported only on demand."""

import cascadekv as ck
import numpy as np
import pytest
import torch


class Foreign:
    """A producer that the library has never heard of, with nothing but the DLPack protocol."""

    def __init__(self, tensor):
        self._tensor = tensor

    def __dlpack__(self, **options):
        return self._tensor.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._tensor.__dlpack_device__()


class Legacy(Foreign):
    """The same, from before DLPack 1.0."""

    def __dlpack__(self, stream=None):
        return self._tensor.__dlpack__(stream=stream)


def to_numpy(tensor):
    if tensor.dtype != torch.bfloat16:
        return tensor.cpu().numpy()
    return tensor.cpu().view(torch.int16).numpy().view(pytest.importorskip("ml_dtypes").bfloat16)


def to_cupy(tensor):
    host = to_numpy(tensor)
    return pytest.importorskip("cupy").asarray(host.view(f"u{host.itemsize}")).view(host.dtype)


def to_jax(tensor):
    jax = pytest.importorskip("jax")
    try:
        target = jax.devices(tensor.device.type)[0]
    except RuntimeError as error:
        pytest.skip(f"JAX cannot use {tensor.device}: {error}")
    return jax.device_put(to_numpy(tensor), target)


CONVERTERS = {
    "numpy": to_numpy,
    "torch": lambda tensor: tensor,
    "cupy": to_cupy,
    "jax": to_jax,
    "Array": lambda tensor: ck.to_device(tensor, tensor.device),
    "foreign": Foreign,
    "legacy": Legacy,
}


def convert(kind, *tensors):
    """Copies of `tensors` as arrays of `kind`, on their device."""
    arrays = [CONVERTERS[kind](tensor.clone()) for tensor in tensors]
    if tensors[0].is_cuda:
        torch.cuda.synchronize()
    return arrays


def to_torch(array):
    """A host tensor from any kind of array, or a tuple of them from a tuple."""
    if isinstance(array, tuple | list):
        return tuple(map(to_torch, array))
    if isinstance(array, Foreign):
        array = array._tensor
    if isinstance(array, torch.Tensor):
        return array.cpu()
    if isinstance(array, ck.Array):
        return torch.from_dlpack(array).cpu()
    host = np.array(array.get() if hasattr(array, "get") else array)
    if host.dtype.name == "bfloat16":
        return torch.from_numpy(host.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(host)
