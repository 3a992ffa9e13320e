#include "backends/cuda/device/backward.cuh"
#include "backends/cuda/hopper/products.cuh"

namespace cascadekv::cuda::hopper {

void backward(const BackwardRun& run, size_t shape, const Queue& queue) {
  launch_backward<Products>(run, shape, queue);
}

}  // namespace cascadekv::cuda::hopper
