#include "backends/cuda/hopper/attend.cuh"

namespace cascadekv::cuda::hopper {

template std::string_view attend<DType::float16, 576, 512>(const Run&, const Queue&);
template std::string_view attend<DType::bfloat16, 576, 512>(const Run&, const Queue&);

}  // namespace cascadekv::cuda::hopper
