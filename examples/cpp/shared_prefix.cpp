// One decoding step of two requests that share two pages. Usage: shared_prefix [cpu | cuda | vulkan]
#include <cascadekv/cascadekv.h>

#include <array>
#include <cmath>
#include <exception>
#include <iostream>
#include <vector>

namespace ck = cascadekv;

namespace {

constexpr std::int64_t kPages = 4;
constexpr std::int64_t kPageSize = 16;
constexpr std::int64_t kDim = 64;

ck::Array upload(std::vector<float>& values, std::initializer_list<std::int64_t> shape, ck::Device device) {
  return ck::to_device(ck::Tensor::contiguous(values.data(), ck::DType::float32, shape), device);
}

bool decodes_correctly(ck::Device device) {
  // Page p holds the number p. With queries of zero, a result is the mean over the request's pages.
  std::vector<float> pool;
  for (int page = 0; page < kPages; ++page)
    pool.insert(pool.end(), kPageSize * kDim, static_cast<float>(page));
  std::vector<float> zeros(2 * kDim);
  const ck::Array pages = upload(pool, {kPages, kPageSize, 1, kDim}, device);
  const ck::Array q = upload(zeros, {2, 1, kDim}, device);
  const ck::Array out({2, 1, kDim}, ck::DType::float32, device);

  const std::array indptr{0, 3, 6};
  const std::array indices{0, 1, 2, 0, 1, 3};
  const std::array lengths{48, 48};
  ck::Plan plan({ck::PageTable{indptr, indices, lengths, kPageSize}},
                {.q_heads = 1, .kv_heads = 1, .head_dim = kDim, .dtype = ck::DType::float32}, device,
                {.share = ck::Share::always});
  plan.run(q.tensor(), pages.tensor(), pages.tensor(), {out.tensor()});

  const ck::Array fetched = ck::to_device(out.tensor(), ck::Device::parse("cpu"));
  const auto* means = static_cast<const float*>(fetched.tensor().data);
  const ck::Description description = plan.describe();
  std::cout << plan.device().name() << " read " << description.bytes_read << " of "
            << description.bytes_read_unshared << " bytes, and got " << means[0] << " and " << means[kDim]
            << '\n';
  return std::abs(means[0] - 1) < 1e-4 && std::abs(means[kDim] - 4.0 / 3) < 1e-4;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return decodes_correctly(ck::Device::parse(argc > 1 ? argv[1] : "cpu")) ? 0 : 1;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 2;
  }
}
