"""NumPy's arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..typing import Tensor
from .adapter import Framework, Loan
from .dtypes import numpy_dtype, without_ml_dtype


class NumPy(Framework):
    def cuda_index(self, array: Tensor) -> int:
        return -1

    def lend(self, array: Tensor, stream: int) -> Loan:
        if isinstance(array, np.ma.MaskedArray):
            raise BufferError("its mask would be ignored")
        view, dtype = without_ml_dtype(array)
        return Loan(view.__dlpack__(max_version=(1, 0)), 0, dtype)

    def empty(self, shape: tuple[int, ...], dtype: str, device: str, stream: int | None) -> Tensor:
        return np.empty(shape, numpy_dtype(dtype))

    def to_numpy(self, array: Tensor) -> NDArray[Any]:
        return np.asarray(array)
