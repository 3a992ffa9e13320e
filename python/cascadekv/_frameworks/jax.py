"""JAX's arrays, which are immutable, and whose streams are its own affair."""

import dataclasses
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..typing import Tensor
from .adapter import Framework, Loan


class Jax(Framework):
    def lend(self, array: Tensor, stream: int) -> Loan:
        return dataclasses.replace(super().lend(array, stream), is_read_only=True)

    def adopt(self, result: Tensor) -> Tensor:
        return sys.modules["jax.numpy"].from_dlpack(result)

    def to_numpy(self, array: Tensor) -> NDArray[Any]:
        return np.asarray(array)
