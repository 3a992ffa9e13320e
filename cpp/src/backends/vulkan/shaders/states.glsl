// Softmax states, and the writing of a finished row. Logits, shifts and LSEs are natural logarithms, because
// a finite one can overflow in base 2.

// e^(logit - shift). Subtracting first keeps the difference exact when both are large.
float relative_exp(float logit, float shift) {
  precise const float exponent = (logit - shift) * kLog2E;
  return exp2_or_nan(exponent);
}

// A stored LSE as a natural logarithm. Either infinity marks an empty state.
float incoming_lse(float lse, float to_natural) { return is_plus_infinity(lse) ? -kInfinity : lse * to_natural; }

// What to subtract from logits with this maximum. With no visible key, -inf - -inf must not arise.
float shift_for(float maximum) { return is_minus_infinity(maximum) ? 0.0 : maximum; }

struct Normalizer {
  float factor;  // Turns the weighted sum of values into the output.
  float lse;
};

// For a row whose weights e^(logit - shift) add up to `total`. The sink is one more logit.
Normalizer normalizer_for(float shift, float total, float sink) {
  if (is_zero(total)) return Normalizer(0.0, sink);
  if (is_nan(total) || is_nan(sink)) return Normalizer(kNaN, kNaN);
  if (is_minus_infinity(sink)) return Normalizer(1.0 / total, shift + log(total));
  // Both terms are relative to the larger of the shift and the sink, so neither can overflow.
  const float ratio = relative_exp(min(shift, sink), max(shift, sink));
  const float keys_weight = sink > shift ? ratio : 1.0;
  const float denominator = total * keys_weight + (sink > shift ? 1.0 : ratio);
  return Normalizer(keys_weight / denominator, max(shift, sink) + log(denominator));
}

// Where a weighted sum of values goes, and the factor that normalizes it.
struct Target {
  Address address;
  int dtype;
  float factor;
};

// Of the threads that share a row, one `writes_lse`.
Target final_target(Destination result, int row, int head, float shift, float total, bool writes_lse) {
  float sink = -kInfinity;
  if (!is_null(result.sinks.data)) {
    // A sink is a state with that LSE and a value of 0, so either infinity means that there is none.
    sink = incoming_lse(load_float(address_in(result.sinks, 0, head), dtype_of(result.sinks)), 1.0);
  }
  const Normalizer normalizer = normalizer_for(shift, total, sink);
  if (writes_lse && !is_null(result.lse.data)) {
    precise const float lse = normalizer.lse * (kLog2E * result.lse_from_log2);
    store_float(address_in(result.lse, row, head), lse);
  }
  return Target(address_in(result.out_, row, head), dtype_of(result.out_), normalizer.factor);
}

void store_sums(Target target, int channel, int dim, vec4 sums) {
  const Address address = advanced(target.address, channel, target.dtype);
  store_quad(address, target.dtype, dim - channel, sums * target.factor);
}
