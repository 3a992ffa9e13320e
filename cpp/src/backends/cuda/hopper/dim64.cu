#include "backends/cuda/hopper/attend.cuh"

namespace cascadekv::cuda::hopper {

template void attend<DType::float16, 64>(const Run&, const Queue&);
template void attend<DType::bfloat16, 64>(const Run&, const Queue&);

}  // namespace cascadekv::cuda::hopper
