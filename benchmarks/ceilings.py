"""The device's read bandwidth and matrix throughput, measured in the same run as the cells."""

import sys
from concurrent.futures import ThreadPoolExecutor

import cascadekv
import numpy as np
import torch

from .contest import describe_failure
from .results import Ceilings
from .timing import Step, medians

_READ_KERNEL = r"""
extern "C" __global__ void read_all(const uint4* words, long long count, unsigned* sink) {
  const long long threads = (long long)gridDim.x * blockDim.x;
  unsigned bits = 0;
#pragma unroll 8
  for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < count; i += threads) {
    const uint4 word = __ldcs(words + i);
    bits |= (word.x ^ word.y) + (word.z ^ word.w);
  }
  if (bits == 1) *sink = bits;  // Keeps the loads alive.
}
"""
_BLOCKS_PER_SM, _BLOCK_THREADS = 4, 512
_CHUNKS_PER_THREAD = 8
_ROUNDS = 5
#: The dtypes that a kernel family multiplies in pairs of bfloat16.
_PAIRED_DTYPES = {"avx512bf16": ("bfloat16",), "amx": ("bfloat16", "float16")}


def measure_ceilings(device: str, dtype: str) -> Ceilings:
    """The matrix rate is for `dtype` on a GPU. A CPU computes in float32, or in pairs of bfloat16."""
    if device != "cpu":
        return Ceilings(_read_rate(device, 2 << 30), _matrix_rate(device, getattr(torch, dtype), 8192))
    narrow = _PAIRED_DTYPES.get(_cpu_family_in_use(), ())
    return Ceilings(
        _read_rate(device, 512 << 20),
        _matrix_rate(device, torch.float32, 2048),
        dict.fromkeys(narrow, _matrix_rate(device, torch.bfloat16, 4096)) if narrow else {},
    )


def _cpu_family_in_use() -> str:
    return next(found.description.split()[0] for found in cascadekv.devices() if found.name == "cpu")


def _read_rate(device: str, size: int) -> float:
    data = torch.rand(size // 4, device=device)
    readers: dict[str, Step] = {"sum": lambda _: data.sum()}
    if device == "cpu":
        matrix = data.view(-1, 4096)
        array = matrix.numpy()
        readers["matrix-vector"] = lambda _: matrix @ matrix[0]
        readers["NumPy matrix-vector"] = lambda _: array @ array[0]
        readers["NumPy in chunks"] = _balanced_reader(data)
    else:
        try:
            readers["kernel"] = _cupy_reader(data)
        except Exception as error:
            print(
                f"No CuPy read kernel, so torch sets the ceiling: {describe_failure(error)}", file=sys.stderr
            )
    return size / min(medians(readers, 2, device, _ROUNDS).values()) * 1e6


def _balanced_reader(data: torch.Tensor) -> Step:
    """The other readers give each thread an equal part, and so wait for the slowest core."""
    threads = torch.get_num_threads()
    pool = ThreadPoolExecutor(threads)
    chunks = np.array_split(data.numpy().view(np.uint32), _CHUNKS_PER_THREAD * threads)
    return lambda _: list(pool.map(np.maximum.reduce, chunks))


def _cupy_reader(data: torch.Tensor) -> Step:
    import cupy

    kernel = cupy.RawKernel(_READ_KERNEL, "read_all")
    sink = torch.zeros(1, dtype=torch.int32, device=data.device)
    blocks = torch.cuda.get_device_properties(data.device).multi_processor_count * _BLOCKS_PER_SM

    def read(_: int) -> None:
        arguments = (np.uint64(data.data_ptr()), np.int64(data.nbytes // 16), np.uint64(sink.data_ptr()))
        with cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream):
            kernel((blocks,), (_BLOCK_THREADS,), arguments)

    read(0)
    return read


def _matrix_rate(device: str, dtype: torch.dtype, size: int) -> float:
    left, right, out = torch.randn(3, size, size, dtype=dtype, device=device)
    products: dict[str, Step] = {"torch": lambda _: torch.mm(left, right, out=out)}
    if device == "cpu":
        products |= _other_cpu_products(left, right, out)
    return 2 * size**3 / min(medians(products, 2, device, _ROUNDS).values()) * 1e6


def _other_cpu_products(left: torch.Tensor, right: torch.Tensor, out: torch.Tensor) -> dict[str, Step]:
    """Other libraries and layouts, since a BLAS may run at half rate on a processor it does not know."""
    linear = torch.nn.functional.linear
    if left.dtype != torch.float32:
        return {"transposed": lambda _: linear(left, right)}
    products: dict[str, Step] = {"NumPy": lambda _: np.matmul(left.numpy(), right.numpy(), out=out.numpy())}
    if torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
        operands = left.to_mkldnn(), right.to_mkldnn()
        products["oneDNN"] = lambda _: linear(*operands)
    return products
