#include "backends/cuda/ampere/attend.cuh"

namespace cascadekv::cuda::ampere {

template std::string_view attend<DType::float16, 128, 128>(const Run&, const Queue&);
template std::string_view attend<DType::bfloat16, 128, 128>(const Run&, const Queue&);

}  // namespace cascadekv::cuda::ampere
