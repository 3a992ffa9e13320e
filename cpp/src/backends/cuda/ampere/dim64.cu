#include "backends/cuda/ampere/attend.cuh"

namespace cascadekv::cuda::ampere {

template void attend<DType::float16, 64>(const Run&, const Queue&);
template void attend<DType::bfloat16, 64>(const Run&, const Queue&);

}  // namespace cascadekv::cuda::ampere
