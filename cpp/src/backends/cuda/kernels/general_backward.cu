// The backward pass of contract/backward.h in plain float32 arithmetic, for any dtype, dim and alignment.
// A block owns 16 keys, or 16 pairs of a query and a head, and streams the other side 32 rows at a step.
// A lane has one streamed row in the dot products, and four channels of every 128 in the gradients.
#include "backends/cuda/device/launch.cuh"
#include "backends/cuda/device/logits.cuh"
#include "backends/cuda/kernels/general.cuh"

namespace cascadekv::cuda::general {
namespace {

constexpr int kThreads = kWarps * kWarpSize;

__device__ int lane() { return threadIdx.x % kWarpSize; }
__device__ int warp() { return threadIdx.x / kWarpSize; }

/// A key, or a query for one head.
struct Entry {
  static constexpr int32_t kNone = -1;

  int32_t index = kNone;  ///< Of its token.
  int32_t head = 0;
  TreeToken token{};
  float lse = 0;  ///< Of a query only, as is delta.
  float delta = 0;
};

template <bool kIsKey>
__device__ Entry entry_of(const BackwardRun& run, int32_t index, int32_t head) {
  Entry entry{index, head, run.tokens[index]};
  if constexpr (!kIsKey) {
    const QueryRecord record = run.records[int64_t{head} * run.token_count + index];
    entry.lse = record.lse;
    entry.delta = record.delta;
  }
  return entry;
}

/// One of a side's two arrays: K or Q, and V or dO.
template <int kChunks>
class Operand {
 public:
  /// `staged` is [kKeysPerStep, kPitch] for the block, and `owned` [kWarpRows, kChunks * 128] for the warp.
  __device__ Operand(const RowsView& streamed, int dim, float* staged, float* owned)
      : streamed_(streamed), dim_(dim), staged_(staged), owned_(owned) {}

  __device__ void load_owned(const RowsView& rows, int row, const Entry& entry) const {
    for (int channel = lane(); channel < kChannels; channel += kWarpSize) {
      const bool exists = entry.index != Entry::kNone && channel < dim_;
      owned_[row * kChannels + channel] = exists ? element(rows, entry.token.row, entry.head, channel) : 0.0F;
    }
  }

  /// Adds the dot product of this lane's streamed row with each of the warp's own.
  __device__ void dot(float (&products)[kWarpRows], const Entry& streamed) const {
    for (int first = 0; first < dim_; first += kChunkChannels) {
      stage(streamed, first);
      for (int channel = 0; channel < min(kChunkChannels, dim_ - first); channel += 4) {
        const float4 a = *reinterpret_cast<const float4*>(staged_ + lane() * kPitch + channel);
#pragma unroll
        for (int row = 0; row < kWarpRows; ++row) {
          const float4 b = *reinterpret_cast<const float4*>(owned_ + row * kChannels + first + channel);
          products[row] += fmaf(a.x, b.x, a.y * b.y) + fmaf(a.z, b.z, a.w * b.w);
        }
      }
    }
  }

  /// Adds the step's rows to the gradient of each of the warp's own, with each lane's factors.
  __device__ __forceinline__ void accumulate(const float (&factors)[kWarpRows], const Entry& streamed) {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (chunk * kChunkChannels >= dim_) break;
      stage(streamed, chunk * kChunkChannels);
      float added[kWarpRows][4] = {};  // A step is summed apart, which keeps long sums accurate.
#pragma unroll 4
      for (int source = 0; source < kKeysPerStep; ++source) {
        const auto values = Stored<DType::float32, 4>::load(staged_, source * kPitch + 4 * lane());
#pragma unroll
        for (int row = 0; row < kWarpRows; ++row) {
          const float factor = __shfl_sync(kAllLanes, factors[row], source);
#pragma unroll
          for (int part = 0; part < 4; ++part)
            added[row][part] = fmaf(factor, values[part], added[row][part]);
        }
      }
#pragma unroll
      for (int index = 0; index < 4 * kWarpRows; ++index) {
        gradients_[index / 4][4 * chunk + index % 4] += added[index / 4][index % 4];
      }
    }
  }

  __device__ __forceinline__ void store(const RowsView& target, int row, const Entry& entry,
                                        float factor) const {
#pragma unroll
    for (int part = 0; part < 4 * kChunks; ++part) {
      const int channel = part / 4 * kChunkChannels + 4 * lane() + part % 4;
      const float value[1] = {gradients_[row][part]};
      if (entry.index == Entry::kNone || channel >= dim_) continue;
      store_floats(target.data, target.dtype, target.offset(entry.token.row, entry.head) + channel, value,
                   factor);
    }
  }

 private:
  static constexpr int kChannels = kChunks * kChunkChannels;

  /// The block widens one chunk of the step's rows. In every warp, lane i knows row i.
  __device__ void stage(const Entry& streamed, int first_channel) const {
    const int32_t own_row = streamed.index == Entry::kNone ? Entry::kNone : streamed.token.row;
    __syncthreads();
    for (int source = warp(); source < kKeysPerStep; source += kWarps) {
      const int32_t row = __shfl_sync(kAllLanes, own_row, source);
      const int32_t head = __shfl_sync(kAllLanes, streamed.head, source);
#pragma unroll
      for (int channel = lane(); channel < kChunkChannels; channel += kWarpSize) {
        const bool exists = row != Entry::kNone && first_channel + channel < dim_;
        staged_[source * kPitch + channel] =
            exists ? element(streamed_, row, head, first_channel + channel) : 0.0F;
      }
    }
    __syncthreads();
  }

  const RowsView& streamed_;
  int dim_;
  float* staged_;
  float* owned_;
  float gradients_[kWarpRows][4 * kChunks] = {};
};

/// Turns q.k into P, and dP into dS, which still lacks the scale.
__device__ void differentiate(const BackwardArguments& arguments, const Entry& query, const Entry& key,
                              float& weight, float& gradient) {
  float logit = weight * arguments.scale;
  gradient -= query.delta;
  if (arguments.softcap != 0) {
    const SoftCap softcap(arguments.softcap);
    logit = softcap.apply(logit);
    gradient *= softcap.slope_at(logit);
  }
  const float exponent = logit - query.lse;  // Rounding can put a huge logit above its row's LSE.
  const bool is_visible = key.index <= query.index && query.index < key.token.subtree_end &&
                          query.token.position - key.token.position < arguments.window;
  weight = is_visible ? fast_exp2((exponent > 0 ? 0 : exponent) * kLog2E) : 0;
  gradient = is_visible ? weight * gradient : 0;
}

/// Calls step(entry) with this lane's query, for all the queries that may see a tile of keys.
template <typename Step>
__device__ __forceinline__ void stream_queries(const BackwardRun& run, const TreeTile& tile, int kv_head,
                                               Step step) {
  const int group = run.arguments.heads.group();
  for (int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
    for (int32_t first = tile.begin; first < tile.subtree_end;
         first = tile.query_from(first + kKeysPerStep)) {
      step(first + lane() < tile.subtree_end ? entry_of<false>(run, first + lane(), head) : Entry{});
    }
  }
}

/// The same for the keys that a tile of queries may see. A step takes keys whose indices are consecutive.
template <typename Step>
__device__ __forceinline__ void stream_keys(const BackwardRun& run, const TreeTile& tile, int kv_head,
                                            Step step) {
  for (int32_t first = tile.end - 1; first >= 0;) {
    const int32_t key = first - lane();
    const bool is_last = key <= 0 || lane() == kWarpSize - 1 || tile.key_below(key) != key - 1;
    const int last_lane = __ffs(__ballot_sync(kAllLanes, is_last)) - 1;
    step(lane() <= last_lane ? entry_of<true>(run, key, kv_head) : Entry{});
    first = tile.key_below(first - last_lane);
  }
}

template <bool kOwnsKeys, int kQkChunks, int kVChunks>
__global__ __launch_bounds__(kThreads) void gradient_kernel(const __grid_constant__ BackwardRun run) {
  extern __shared__ float4 memory[];
  wait_for_earlier_kernels();
  const BackwardArguments& arguments = run.arguments;
  const Heads& heads = arguments.heads;
  const int kv_head = blockIdx.x % heads.kv_heads;
  const int per_token = kOwnsKeys ? 1 : heads.group();
  // The costly tiles come first: early keys, and late queries.
  const int64_t first =
      int64_t{(kOwnsKeys ? blockIdx.x : gridDim.x - 1 - blockIdx.x) / heads.kv_heads} * kTileRows;
  const int64_t end = min(first + kTileRows, int64_t{run.token_count} * per_token);

  float* staged = reinterpret_cast<float*>(memory);
  float* owned =
      staged + kKeysPerStep * kPitch + warp() * kWarpRows * (kQkChunks + kVChunks) * kChunkChannels;
  Operand<kQkChunks> qk(kOwnsKeys ? arguments.q : arguments.k, heads.qk_dim, staged, owned);
  Operand<kVChunks> values(kOwnsKeys ? arguments.grad_state.out : arguments.v, heads.v_dim, staged,
                           owned + kWarpRows * kQkChunks * kChunkChannels);
  Entry entries[kWarpRows];
#pragma unroll
  for (int row = 0; row < kWarpRows; ++row) {
    if (const int64_t number = first + warp() * kWarpRows + row; number < end) {
      entries[row] = entry_of<kOwnsKeys>(run, number / per_token, kv_head * per_token + number % per_token);
    }
    qk.load_owned(kOwnsKeys ? arguments.k : arguments.q, row, entries[row]);
    values.load_owned(kOwnsKeys ? arguments.v : arguments.grad_state.out, row, entries[row]);
  }

  const auto step = [&](const Entry& streamed) {
    float weights[kWarpRows] = {};
    float gradients[kWarpRows] = {};
    qk.dot(weights, streamed);
    values.dot(gradients, streamed);
#pragma unroll
    for (int row = 0; row < kWarpRows; ++row) {
      differentiate(arguments, kOwnsKeys ? streamed : entries[row], kOwnsKeys ? entries[row] : streamed,
                    weights[row], gradients[row]);
    }
    if constexpr (kOwnsKeys) values.accumulate(weights, streamed);
    qk.accumulate(gradients, streamed);
  };
  const TreeTile tile(run.tokens, first / per_token, (end - 1) / per_token + 1, arguments.window);
  if constexpr (kOwnsKeys) {
    stream_queries(run, tile, kv_head, step);
  } else {
    stream_keys(run, tile, kv_head, step);
  }

#pragma unroll
  for (int row = 0; row < kWarpRows; ++row) {
    qk.store(kOwnsKeys ? arguments.grad_k : arguments.grad_q, row, entries[row], arguments.scale);
    if constexpr (kOwnsKeys) values.store(arguments.grad_v, row, entries[row], 1);
  }
}

template <int kQkChunks, int kVChunks>
void launch_gradients(const BackwardRun& run, const Queue& queue) {
  constexpr int kShared =
      (kKeysPerStep * kPitch + kTileRows * (kQkChunks + kVChunks) * kChunkChannels) * sizeof(float);
  const Heads& heads = run.arguments.heads;
  const auto geometry = [&](int64_t rows) {
    return Geometry{grid_of(ceil_div<int64_t>(rows, kTileRows) * heads.kv_heads), kThreads, kShared};
  };
  const int64_t tokens = run.token_count;
  launch<gradient_kernel<true, kQkChunks, kVChunks>, kShared>(queue, geometry(tokens), run);
  launch<gradient_kernel<false, kQkChunks, kVChunks>, kShared>(queue, geometry(tokens * heads.group()), run);
}

}  // namespace

void backward(const BackwardRun& run, const Queue& queue) {
  const Heads& heads = run.arguments.heads;
  if (std::max(heads.qk_dim, heads.v_dim) <= kChunkChannels) {
    launch_gradients<1, 1>(run, queue);
  } else {
    launch_gradients<kMaxQkChunks, kMaxVChunks>(run, queue);
  }
}

}  // namespace cascadekv::cuda::general
