// Compiles the pipelines of the first Vulkan device, and names each beforehand. It runs none, so a driver
// that has a compiler but no card will do. amd_spills.py reads the compiler's statistics between the names.
#include <algorithm>
#include <iostream>
#include <set>
#include <utility>

#include "backends/vulkan/families.h"

namespace cascadekv::vulkan {
namespace {

class Compiler {
 public:
  void compile(std::string_view name, Shader shader, const Specialization& constants) {
    if (!seen_.emplace(shader, constants).second) return;
    std::cerr << "pipeline: " << name << ", " << name_of(static_cast<DType>(constants.input_type))
              << ", loads of " << constants.vector_width;
    if (constants.rows != 0) std::cerr << ", " << constants.rows << " rows, dim " << constants.qk_dim;
    std::cerr << (constants.has_cap_or_mask != 0 ? ", masked\n" : "\n");
    pipelines_.get(shader, constants);
  }

  void compile_attention(DType dtype, DType kv_dtype, int32_t dim) {
    const Kernel kernel = choose_kernel(physical_, {1, 1, dim, std::min(dim, kMaxVDim), dtype, kv_dtype});
    const bool is_portable = kernel.family == "portable";
    for (Specialization constants : kernel.specializations) {
      for (const int32_t width : {1, 4, is_portable ? 4 : 8}) {
        for (const int32_t is_masked : {0, is_portable ? 0 : 1}) {
          constants.vector_width = width;
          constants.has_cap_or_mask = is_masked;
          compile(kernel.family, kernel.shader, constants);
        }
      }
    }
  }

 private:
  const PhysicalDevice& physical_ = physical_devices().at(0);
  Driver driver_{physical_.open()};
  Pipelines pipelines_{physical_, driver_};
  std::set<std::pair<Shader, Specialization>> seen_;
};

void compile_all() {
  Compiler compiler;
  compiler.compile("merge_pair", shaders::merge_pair, {});
  compiler.compile("copy_pages", shaders::copy_pages, {});
  for (const DType kv_dtype : {DType::float16, DType::bfloat16, DType::float32, DType::float8_e4m3fn}) {
    const auto input_type = static_cast<int32_t>(kv_dtype);
    compiler.compile("append", shaders::append, {.input_type = input_type});
    for (const int32_t width : {1, 4}) {
      compiler.compile("merge", shaders::merge, {.input_type = input_type, .vector_width = width});
    }
    for (const DType dtype : {DType::float16, DType::bfloat16, DType::float32}) {
      for (const int32_t dim : {32, 64, 80, 96, 128, 160, 192, 224, 256, kMaxVDim, kMaxQkDim}) {
        compiler.compile_attention(dtype, kv_dtype, dim);
      }
    }
  }
}

}  // namespace
}  // namespace cascadekv::vulkan

int main() { cascadekv::vulkan::compile_all(); }  // NOLINT(bugprone-exception-escape)
