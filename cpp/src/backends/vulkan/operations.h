// The operations that need no plan.
#pragma once

#include <vector>

#include "backends/vulkan/gpu.h"
#include "backends/vulkan/uniforms.h"

namespace cascadekv::vulkan {

/// Adds the dispatches of a merge. They point to `uniforms`.
void add_merge(Gpu& gpu, const MergeArguments& arguments, MergeUniforms& uniforms,
               std::vector<Dispatch>& dispatches);

void merge(Gpu& gpu, const MergeArguments& arguments);
void merge_pair(Gpu& gpu, const MergePairArguments& arguments);
void append(Gpu& gpu, const AppendArguments& arguments);
void copy_pages(Gpu& gpu, const PageCopyArguments& arguments);

}  // namespace cascadekv::vulkan
