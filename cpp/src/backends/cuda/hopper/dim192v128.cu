#include "backends/cuda/hopper/attend.cuh"

namespace cascadekv::cuda::hopper {

template std::string_view attend<DType::float16, 192, 128>(const Run&, const Queue&);
template std::string_view attend<DType::bfloat16, 192, 128>(const Run&, const Queue&);

}  // namespace cascadekv::cuda::hopper
