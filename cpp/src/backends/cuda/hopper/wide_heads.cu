#include "backends/cuda/device/wide_heads.cuh"
#include "backends/cuda/hopper/products.cuh"

namespace cascadekv::cuda::hopper {

std::string_view attend_wide(const Run& run, const Queue& queue) { return launch_wide<Products>(run, queue); }

}  // namespace cascadekv::cuda::hopper
