// The rules of contract/softmax.h, and the writing of a finished row. Scores and LSEs are in base 2.

float incoming_lse(float lse, float to_log2) { return lse == kInfinity ? -kInfinity : lse * to_log2; }

// What to subtract from scores whose maximum is `peak`: with no visible key, -inf - -inf must not arise.
float shift_for(float peak) { return peak == -kInfinity ? 0.0 : peak; }

struct Normalizer {
  float factor;
  float lse;
};

// Finishes a row whose weights 2^(score - shift) add up to `total`.
Normalizer normalizer_for(float shift, float total, float sink) {
  if (total == 0.0) return Normalizer(0.0, sink);
  if (isnan(total) || isnan(sink)) return Normalizer(kNaN, kNaN);
  const float lse = shift + log2(total);
  if (sink == -kInfinity) return Normalizer(1.0 / total, lse);
  const float peak = max(lse, sink);
  const float keys = exp2(lse - peak);
  const float both = keys + exp2(sink - peak);
  return Normalizer(keys / (both * total), peak + log2(both));
}

// Where a weighted sum of values goes, and the factor that normalizes it.
struct Target {
  uint64_t address;
  int dtype;
  float factor;
};

// One of the threads that share the row `writes_lse`.
Target final_target(Destination result, int row, int head, float shift, float total, bool writes_lse) {
  float sink = -kInfinity;
  if (result.sinks.data != kNull) {
    sink = load_float(address_in(result.sinks, 0, head), dtype_of(result.sinks)) * kLog2E;
  }
  const Normalizer normalizer = normalizer_for(shift, total, sink);
  if (writes_lse && result.lse.data != kNull) {
    store_float(address_in(result.lse, row, head), normalizer.lse * result.lse_from_log2);
  }
  return Target(address_in(result.values, row, head), dtype_of(result.values), normalizer.factor);
}

void store_sums(Target target, int channel, int dim, vec4 sums) {
  const uint64_t address = advanced(target.address, channel, target.dtype);
  store_quad(address, target.dtype, dim - channel, sums * target.factor);
}
