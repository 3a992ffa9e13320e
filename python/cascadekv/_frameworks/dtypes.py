"""The dtypes that NumPy and CuPy have only through ml_dtypes, and cannot export."""

from typing import Any

import numpy as np

from ..typing import Tensor

_ML_DTYPES = ("bfloat16", "float8_e4m3fn")


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name not in _ML_DTYPES:
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError as error:
        raise TypeError(f"a NumPy array of {name} needs the ml_dtypes package; install it") from error
    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype


def without_ml_dtype(array: Tensor) -> tuple[Tensor, str | None]:
    """A view that DLPack can carry, and the true dtype if that view is of integers."""
    if array.dtype.kind == "V" and (name := array.dtype.name) in _ML_DTYPES:
        return array.view(f"u{array.dtype.itemsize}"), name
    return array, None
