#include "backends/cuda/ampere/products.cuh"
#include "backends/cuda/device/backward.cuh"

namespace cascadekv::cuda::ampere {

void backward(const BackwardRun& run, size_t shape, const Queue& queue) {
  launch_backward<Products>(run, shape, queue);
}

}  // namespace cascadekv::cuda::ampere
