#include "backends/cuda/ampere/products.cuh"
#include "backends/cuda/device/wide_heads.cuh"

namespace cascadekv::cuda::ampere {

std::string_view attend_wide(const Run& run, const Queue& queue) { return launch_wide<Products>(run, queue); }

}  // namespace cascadekv::cuda::ampere
