#include "backends/cuda/hopper/attend.cuh"

namespace cascadekv::cuda::hopper {

template std::string_view attend<DType::float16, 64, 64>(const Run&, const Queue&);
template std::string_view attend<DType::bfloat16, 64, 64>(const Run&, const Queue&);

}  // namespace cascadekv::cuda::hopper
