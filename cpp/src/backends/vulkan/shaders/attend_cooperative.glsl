// Attention on cooperative matrices. A workgroup stages K and V in shared memory, with the next step's loads
// in flight meanwhile, and each of its subgroups owns kM rows.
//
// Vulkan does not say which lane holds which element of a matrix, so work on single rows goes through shared
// memory. Few steps need any, because the online softmax rescales lazily: a row's running maximum is raised
// only when a logit exceeds it by kRescaleThreshold.
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_shuffle : require
#extension GL_KHR_shader_subgroup_vote : require
#include "prelude.glsl"
#include "elements.glsl"
#include "views.glsl"
#include "states.glsl"
#include "tasks.glsl"

// RoundingModeRTE for float16: conversions round to nearest even.
spirv_execution_mode(capabilities = [4467], 4462, 16);
#ifdef ROUNDS_ALL_WIDTHS_ALIKE
spirv_execution_mode(capabilities = [4467], 4462, 32);
#endif

layout(constant_id = 5) const int kPaddedDim = 128;  // A multiple of 32 that is no less than either dim.
layout(constant_id = 6) const int kQkDim = 128;
layout(constant_id = 7) const int kVDim = 128;
layout(constant_id = 8) const int kStepKeys = 32;  // At most half of kThreads.
layout(constant_id = 9) const int kM = 16;
layout(constant_id = 10) const int kN = 16;
layout(constant_id = 11) const int kK = 16;
layout(constant_id = 12) const bool kHasCapOrMask = false;
layout(constant_id = 13) const bool kIsSoftware = false;
// The last channels of the queries, which stay in shared memory because registers are short.
layout(constant_id = 15) const int kParkedDim = 0;
layout(constant_id = 16) const bool kIsInvariant = false;

#define MatrixA coopmat<Operand, gl_ScopeSubgroup, kM, kK, gl_MatrixUseA>
#define MatrixB coopmat<Operand, gl_ScopeSubgroup, kK, kN, gl_MatrixUseB>
#define Floats coopmat<float, gl_ScopeSubgroup, kM, kN, gl_MatrixUseAccumulator>
#define Halves coopmat<float16_t, gl_ScopeSubgroup, kM, kN, gl_MatrixUseAccumulator>
const int kByRows = gl_CooperativeMatrixLayoutRowMajor;
const int kByColumns = gl_CooperativeMatrixLayoutColumnMajor;

// A logit at the running maximum gets the weight 2^kWeightBits, or else float16 would round a long tail of
// small weights to zero.
const float kWeightBits = 12.0;
// In base 2. The largest weight is then 2^(12 + 3.9), which float16 still holds.
const float kRescaleThreshold = 3.9;
// The running maximum of a row that has seen no key.
const float kLowestFloat = -3.4028234e38;
// A float8 value x is staged as x / 256 if the device can take that, because it is the quickest to make.
const float kStagedScale = kInputType == kFloat8 && kKeepsHalfSubnormals ? 256.0 : 1.0;

const int kLanes = kThreads / (kRows / kM);
const int kLanesPerRow = kLanes / kM;  // 1, 2 or 4.
const int kOwnQuads = kN / 4 / kLanesPerRow;
// 2 or 4. Loops over these are unrolled by hand, since a driver may not unroll a loop that has a barrier.
const int kKeyTiles = kStepKeys / kN;
// Stands for 2 in code for four tiles. RADV crashes on an index past an array's end, even in dead code.
const int kLastPair = kKeyTiles - 2;
const int kChannelTiles = kPaddedDim / kN;
// An octet is eight channels, and fills one uvec4 once staged. An odd pitch avoids bank conflicts.
const int kOctets = kPaddedDim / 8;
const int kPitch = kOctets + 1;
const int kOwnOctets = (kStepKeys * kOctets + kThreads - 1) / kThreads;
const int kScratchPitch = kN / 4 + 1;
const int kKeyTile = 0;
const int kValueTile = kStepKeys * kPitch;
const int kParkedTile = (kRows > 2 * kStepKeys ? kRows : 2 * kStepKeys) * kPitch;
const int kParkedPitch = kParkedDim == 0 ? 0 : kParkedDim / 8 + 1;
const int kHeldDim = kPaddedDim - kParkedDim;

// A step's K and V, and then the parked channels. The queries pass through it first, and the sums last.
shared uvec4 tiles[kParkedTile + kRows * kParkedPitch];
// For each row, one matrix of floats or of weights.
shared uvec4 scratch[kRows * kScratchPitch];
// Where the next kThreads keys are, in K and in V.
shared u64vec2 addresses[kThreads];

MatrixA queries[kHeldDim / kK];
Floats logits[kKeyTiles];
float maximum;  // Of own_row().

// The matrices that last from step to step, as this lane's elements of them. Given whole matrices that change
// under a condition, NVIDIA's compiler keeps two copies and spills.
const int kSums = 0;
const int kMaxima = kChannelTiles;  // Equal along each row.
const int kTotals = kMaxima + 1;    // A row's total is spread over its columns.
float accumulators[kTotals + 1][kN];

#define FOR_EACH(element) [[unroll]] for (int element = 0; element < logits[0].length(); ++element)

void set_accumulator(int index, Floats matrix) {
  FOR_EACH(element) accumulators[index][element] = matrix[element];
}

Floats accumulator(int index) {
  Floats matrix = Floats(0.0);
  FOR_EACH(element) matrix[element] = accumulators[index][element];
  return matrix;
}

int first_row() { return int(gl_SubgroupID) * kM; }
// In work on single rows, kLanesPerRow lanes share a row and take its quads or octets in turn.
int own_row() { return first_row() + quotient(int(gl_SubgroupInvocationID), kLanesPerRow); }
int lane_in_row() { return remainder(int(gl_SubgroupInvocationID), kLanesPerRow); }

// lavapipe treats a subgroup barrier as a workgroup barrier. Its subgroup is one SIMD vector, and needs none.
void sync_subgroup() {
  if (kIsSoftware) {
    subgroupMemoryBarrierShared();
  } else {
    subgroupBarrier();
  }
}

layout(buffer_reference, buffer_reference_align = 8) readonly buffer NarrowOctet { uvec2 bits; };
layout(buffer_reference, buffer_reference_align = 16) readonly buffer WideOctet { uvec4 bits; };

// An octet as it is stored. Channels past the dim are 0.
uvec4 load_octet(Address address, Long quad_stride, int dtype, int dim, int octet) {
  const int count = dim - 8 * octet;
  if (dim < kPaddedDim && count <= 0) return uvec4(0);
  if (kVectorWidth == 8) {
    address += uint(8 * size_of(dtype) * octet);
    return dtype == kFloat8 ? uvec4(NarrowOctet(address).bits, 0, 0) : WideOctet(address).bits;
  }
  address = advanced(address, 2 * octet * quad_stride, dtype);
  const uvec4 low = load_quad_bits(address, dtype, count, kVectorWidth == 4);
  uvec4 high = uvec4(0);
  if (count > 4) {
    high = load_quad_bits(advanced(address, quad_stride, dtype), dtype, count - 4, kVectorWidth == 4);
  }
  return dtype == kFloat8 ? uvec4(low.x, high.x, 0, 0) : uvec4(low.xy, high.xy);
}

// For values that an operand holds exactly.
uvec2 exact_operands(vec4 values) {
  if (kOperandType == kFloat16) return uvec2(packHalf2x16(values.xy), packHalf2x16(values.zw));
  return packed(floatBitsToUint(values) >> 16, 2).xy;
}

uvec4 as_operands(uvec4 stored) {
  if (kInputType != kFloat8) return stored;
  if (!kKeepsHalfSubnormals) {
    return uvec4(exact_operands(float8_quad_as_floats(stored.x)),
                 exact_operands(float8_quad_as_floats(stored.y)));
  }
  uvec4 pairs = uvec4(float8_quad_as_halves(stored.x), float8_quad_as_halves(stored.y));
  if (kOperandType == kFloat16) return pairs;
  [[unroll]] for (int pair = 0; pair < 4; ++pair) {
    const uvec2 wide = floatBitsToUint(unpackHalf2x16(pairs[pair]));
    pairs[pair] = (wide.x >> 16) | (wide.y & 0xFFFF0000u);
  }
  return pairs;
}

// The key (x) and the octet (y) of a thread's `index`-th load in a step.
ivec2 load_position(int index) {
  if (kThreads % kOctets == 0) {
    const int key = quotient(thread_index(), kOctets) + index * (kThreads / kOctets);
    return ivec2(key, remainder(thread_index(), kOctets));
  }
  const int flat_index = thread_index() + index * kThreads;
  return ivec2(quotient(flat_index, kOctets), remainder(flat_index, kOctets));
}

bool is_in_step(ivec2 position) { return kStepKeys * kOctets % kThreads == 0 || position.x < kStepKeys; }

uvec4 fetched_keys[kOwnOctets];
uvec4 fetched_values[kOwnOctets];

// Starts the loads of the step whose keys begin at addresses[first_address]. K and V go together, because a
// compiler may only be able to wait for all loads at once.
void fetch(int first_address) {
  [[unroll]] for (int index = 0; index < kOwnOctets; ++index) {
    const ivec2 position = load_position(index);
    if (!is_in_step(position)) continue;
    const u64vec2 both = addresses[first_address + position.x];
    fetched_keys[index] = load_octet(both.x, arguments.k.quad_stride, kInputType, kQkDim, position.y);
    fetched_values[index] = load_octet(both.y, arguments.v.quad_stride, kInputType, kVDim, position.y);
  }
}

// Moves the fetched step into shared memory. Keys past the last get values of 0, since 0 * infinity is NaN.
void stage(int keys) {
  [[unroll]] for (int index = 0; index < kOwnOctets; ++index) {
    const ivec2 position = load_position(index);
    if (!is_in_step(position)) continue;
    tiles[kKeyTile + position.x * kPitch + position.y] = as_operands(fetched_keys[index]);
    tiles[kValueTile + position.x * kPitch + position.y] = as_operands(fetched_values[index]);
  }
  if (keys >= kStepKeys) return;
  [[unroll]] for (int index = 0; index < kOwnOctets; ++index) {
    const ivec2 position = load_position(index);
    if (is_in_step(position) && position.x >= keys) {
      tiles[kValueTile + position.x * kPitch + position.y] = uvec4(0);
    }
  }
}

void store_addresses(Task task, KeyLocation location) {
  addresses[thread_index()] =
      u64vec2(address_in(arguments.k, task, location), address_in(arguments.v, task, location));
}

void stage_queries(Row row) {
  const Address address = address_in(arguments.q, row.query.row, row.head);
  [[unroll]] for (int first = 0; first < kOctets; first += kLanesPerRow) {
    const int octet = first + lane_in_row();
    const int row_start =
        8 * first < kHeldDim ? own_row() * kPitch : kParkedTile + own_row() * kParkedPitch - kHeldDim / 8;
    tiles[row_start + octet] = load_octet(address, 4, kOperandType, kQkDim, octet);
  }
}

// Also for a subgroup without rows. Set under a condition, each 16-bit element takes a register in RADV.
void load_queries() {
  sync_subgroup();
  [[unroll]] for (int tile = 0; tile < kHeldDim / kK; ++tile) {
    coopMatLoad(queries[tile], tiles, first_row() * kPitch + tile * kK / 8, kPitch, kByRows);
  }
}

void multiply_keys(MatrixA query, int channel) {
  [[unroll]] for (int tile = 0; tile < kKeyTiles; ++tile) {
    MatrixB keys;
    coopMatLoad(keys, tiles, kKeyTile + tile * kN * kPitch + channel / 8, kPitch, kByColumns);
    logits[tile] = coopMatMulAdd(query, keys, logits[tile]);
  }
}

void compute_logits() {
  [[unroll]] for (int tile = 0; tile < kKeyTiles; ++tile) logits[tile] = Floats(0.0);
  [[unroll]] for (int tile = 0; tile < kHeldDim / kK; ++tile) multiply_keys(queries[tile], tile * kK);
  [[unroll]] for (int channel = 0; channel < kParkedDim; channel += kK) {
    MatrixA parked;
    coopMatLoad(parked, tiles, kParkedTile + first_row() * kParkedPitch + channel / 8, kParkedPitch, kByRows);
    multiply_keys(parked, kHeldDim + channel);
  }
}

// For work on single rows: to_scratch(), then reads and writes at own_quad(), then from_scratch().
void to_scratch(Floats matrix) {
  coopMatStore(matrix, scratch, first_row() * kScratchPitch, kScratchPitch, kByRows);
  sync_subgroup();
}

int own_quad(int quad) { return own_row() * kScratchPitch + lane_in_row() * kOwnQuads + quad; }

Floats from_scratch() {
  Floats matrix;
  sync_subgroup();
  coopMatLoad(matrix, scratch, first_row() * kScratchPitch, kScratchPitch, kByRows);
  sync_subgroup();
  return matrix;
}

Floats broadcast_along_rows(float value) {
  [[unroll]] for (int quad = 0; quad < kOwnQuads; ++quad) {
    scratch[own_quad(quad)] = uvec4(floatBitsToUint(value));
  }
  return from_scratch();
}

// logit = q.k * factor. Applying it early costs a trip through the scratch. Applying it late is free in the
// exponent, and `logits` and the maxima then hold q.k.
struct LogitScale {
  bool is_early;
  float factor;
  float to_log2;  // From the units of `logits` to base 2.
};

// Whether any logit of this lane is too far above its running maximum.
bool needs_rescale(LogitScale scaling) {
  float excess = -kInfinity;
  FOR_EACH(element) {
    float highest = logits[0][element];
    [[unroll]] for (int tile = 1; tile < kKeyTiles; ++tile) highest = max(highest, logits[tile][element]);
    excess = max(excess, highest - accumulators[kMaxima][element]);
  }
  return excess * scaling.to_log2 > kRescaleThreshold;
}

// Scales, caps and masks one matrix of logits, and returns the maximum of this lane's part of own_row().
float mask_tile(int tile, Row row, int first_key, LogitScale scaling) {
  float highest = kLowestFloat;
  to_scratch(logits[tile]);
  [[unroll]] for (int quad = 0; quad < kOwnQuads; ++quad) {
    vec4 quad_logits = uintBitsToFloat(scratch[own_quad(quad)]) * (scaling.is_early ? scaling.factor : 1.0);
    [[unroll]] for (int column = 0; column < 4; ++column) {
      const int key = first_key + tile * kN + 4 * (lane_in_row() * kOwnQuads + quad) + column;
      if (!is_visible(row, key)) {
        quad_logits[column] = -kInfinity;
      } else if (kHasCapOrMask) {
        quad_logits[column] = cap_and_mask(quad_logits[column], row, key);
      }
      highest = max(highest, quad_logits[column]);
    }
    scratch[own_quad(quad)] = floatBitsToUint(quad_logits);
  }
  logits[tile] = from_scratch();
  return highest;
}

// The slow path of a step: masks its logits, raises the running maxima to them and rescales the sums.
void update_row_maxima(Row row, int first_key, LogitScale scaling) {
  float highest = max(mask_tile(0, row, first_key, scaling), mask_tile(1, row, first_key, scaling));
  highest = max(maximum, highest);
  if (kKeyTiles == 4) {
    highest = max(highest, max(mask_tile(kLastPair, row, first_key, scaling),
                               mask_tile(kLastPair + 1, row, first_key, scaling)));
  }
  if (kLanesPerRow > 1) highest = max(highest, subgroupShuffleXor(highest, 1));
  if (kLanesPerRow > 2) highest = max(highest, subgroupShuffleXor(highest, 2));
  precise const float difference = maximum - highest;
  // Any row may have brought the subgroup here. An invariant one moves only if it would have done so alone.
  const bool stays = kIsInvariant && !(-difference * scaling.to_log2 > kRescaleThreshold);
  const Floats rescales = broadcast_along_rows(stays ? 1.0 : exp2(difference * scaling.to_log2));
  if (!stays) maximum = highest;
  set_accumulator(kMaxima, broadcast_along_rows(maximum));
  FOR_EACH(element) accumulators[kTotals][element] *= rescales[element];
  [[unroll]] for (int tile = 0; tile < kChannelTiles; ++tile) {
    FOR_EACH(element) accumulators[kSums + tile][element] *= rescales[element];
  }
}

// NVIDIA's compiler may truncate in a conversion to bfloat16. This may lose a NaN, but the total keeps it.
float rounded_to_bfloat16(float weight) {
  return uintBitsToFloat((floatBitsToUint(weight) + 0x8000u) & 0xFFFF0000u);
}

Floats weights_of(int tile, LogitScale scaling) {
  Floats weights = Floats(0.0);
  FOR_EACH(element) {
    precise const float difference = logits[tile][element] - accumulators[kMaxima][element];
    const float weight = exp2(fma(difference, scaling.to_log2, kWeightBits));
    accumulators[kTotals][element] += weight;
    weights[element] = kOperandType == kFloat16 ? weight : rounded_to_bfloat16(weight);
  }
  return weights;
}

// Weights go through the scratch, from column `key` on, to become an A operand. No device has a bfloat16
// accumulator to store them from, so each bfloat16 weight is stored as the float16 that has the same bits.
void store_weights(Floats weights, int key) {
  Halves halves = Halves(0.0);
  FOR_EACH(element) {
    float weight = weights[element];
    if (kOperandType == kBfloat16) weight = uintBitsToFloat(floatBitsToUint(weight) >> 3) * ldexp(1.0, 112);
    halves[element] = float16_t(weight);
  }
  coopMatStore(halves, scratch, first_row() * kScratchPitch + key / 8, kScratchPitch, kByRows);
}

MatrixA load_weights(int key) {
  MatrixA weights;
  coopMatLoad(weights, scratch, first_row() * kScratchPitch + key / 8, kScratchPitch, kByRows);
  return weights;
}

MatrixA converted_in_place(Floats weights) {
  MatrixA converted = MatrixA(Operand(0.0));
  FOR_EACH(element) converted[element] = Operand(weights[element]);
  return converted;
}

// Whether an accumulator and an A operand put the same elements in each lane. It tries a matrix whose
// elements are distinct, and exact in 16 bits.
bool can_convert_in_place() {
  if (kN != kK || queries[0].length() != logits[0].length()) return false;
  Floats probe = Floats(0.0);
  FOR_EACH(element) probe[element] = float(1 + element * kLanes + gl_SubgroupInvocationID);
  store_weights(probe, 0);
  sync_subgroup();
  const MatrixA loaded = load_weights(0);
  sync_subgroup();
  bool agrees = true;
  FOR_EACH(element) agrees = agrees && float(loaded[element]) == probe[element];
  return subgroupAll(agrees);
}

void multiply_values(MatrixA weights, int key) {
  [[unroll]] for (int tile = 0; tile < kChannelTiles; ++tile) {
    MatrixB values;
    coopMatLoad(values, tiles, kValueTile + key * kPitch + tile * kN / 8, kPitch, kByRows);
    set_accumulator(kSums + tile, coopMatMulAdd(weights, values, accumulator(kSums + tile)));
  }
}

// P V for two matrices of logits.
void accumulate_values(int first_tile, LogitScale scaling, bool converts_in_place) {
  if (converts_in_place) {
    [[unroll]] for (int index = 0; index < 2; ++index) {
      const int tile = first_tile + index;
      multiply_values(converted_in_place(weights_of(tile, scaling)), tile * kN);
    }
    return;
  }
  store_weights(weights_of(first_tile, scaling), 0);
  store_weights(weights_of(first_tile + 1, scaling), kN);
  sync_subgroup();
  [[unroll]] for (int key = 0; key < 2 * kN; key += kK) {
    multiply_values(load_weights(key), first_tile * kN + key);
  }
  sync_subgroup();
}

uint operand_pair(vec2 values) {
  if (kOperandType == kFloat16) return packFloat2x16(f16vec2(values));
  return narrowed(values.x, kBfloat16) | (narrowed(values.y, kBfloat16) << 16);
}

// As floats, half of a row's channels fit in its part of the tiles.
void stage_sums(int first_tile) {
  sync_subgroup();
  [[unroll]] for (int tile = 0; tile < kChannelTiles / 2; ++tile) {
    const Floats sums = accumulator(kSums + first_tile + tile);
    coopMatStore(sums, tiles, first_row() * kPitch + tile * kN / 4, kPitch, kByRows);
  }
  sync_subgroup();
}

// Writes the half of own_row() that is in the tiles. The usual cases need no branch for each quad.
void store_half(Epilogue epilogue, int first_channel) {
  const Target target = epilogue.target;
  const int own = own_row() * kPitch + lane_in_row();
  const int channel = first_channel + 4 * lane_in_row();
  const Address address = advanced(target.address, channel, target.dtype);
  if (kVDim == kPaddedDim && dispatch.pass == 0 && is_whole_quad(address, target.dtype, 4)) {
    vec4 quads[kOctets / kLanesPerRow];
    [[unroll]] for (int index = 0; index < quads.length(); ++index) {
      const vec4 sums = uintBitsToFloat(tiles[own + index * kLanesPerRow]);
      quads[index] = with_v_scale(epilogue, sums * target.factor);
    }
    if (target.dtype == kFloat32) {
      [[unroll]] for (int index = 0; index < quads.length(); ++index) {
        Bits128(address + 16 * index * kLanesPerRow).bits = floatBitsToUint(quads[index]);
      }
    } else {
      [[unroll]] for (int index = 0; index < quads.length(); ++index) {
        const uvec2 pairs = uvec2(operand_pair(quads[index].xy), operand_pair(quads[index].zw));
        Bits64(address + 8 * index * kLanesPerRow).bits = pairs;
      }
    }
    return;
  }
  for (int quad = 0; quad < kOctets && channel + 4 * quad < kVDim; quad += kLanesPerRow) {
    store_sums(epilogue, own_row(), channel + 4 * quad, uintBitsToFloat(tiles[own + quad]));
  }
}

void finish(Task task, Row row, LogitScale scaling) {
  float total = 0.0;
  to_scratch(accumulator(kTotals));
  [[unroll]] for (int quad = 0; quad < kOwnQuads; ++quad) {
    total += dot(uintBitsToFloat(scratch[own_quad(quad)]), vec4(1));
  }
  if (kLanesPerRow > 1) total += subgroupShuffleXor(total, 1);
  if (kLanesPerRow > 2) total += subgroupShuffleXor(total, 2);
  const bool is_real = own_row() < task.rows;
  Epilogue epilogue;
  if (is_real) {
    const float unweighted = 1.0 / (1 << int(kWeightBits));
    const float sum_scale = unweighted * kStagedScale;
    const float shift = scaling.is_early ? maximum : maximum * scaling.factor;
    epilogue = epilogue_of(task, row, own_row(), shift, total * unweighted, sum_scale, lane_in_row() == 0);
  }
  stage_sums(0);
  if (is_real) store_half(epilogue, 0);
  stage_sums(kChannelTiles / 2);
  if (is_real) store_half(epilogue, kPaddedDim / 2);
}

void main() {
  const Task task = own_task();
  const int key_begin = task.item.key_begin;
  const int key_end = task.item.key_end;
  if (key_begin >= key_end) return;
  const bool has_rows = first_row() < task.rows;
  const Row row = row_of(task, own_row());
  store_addresses(task, locate_key(task, key_begin + thread_index()));
  barrier();
  fetch(0);
  KeyLocation location = locate_key(task, key_begin + kThreads + thread_index());
  if (has_rows) stage_queries(row);
  load_queries();
  const bool converts_in_place = can_convert_in_place();
  barrier();

  // A positive scale keeps the order of the dot products, so it can be late unless it is extreme.
  const float scale = logit_scale(task) * kStagedScale;
  const bool is_late = !kHasCapOrMask && scale > 1e-30 && scale < 1e30;
  const LogitScale scaling = LogitScale(!is_late, scale, is_late ? scale * kLog2E : kLog2E);
  maximum = kLowestFloat;
  set_accumulator(kMaxima, Floats(kLowestFloat));
  set_accumulator(kTotals, Floats(0.0));
  [[unroll]] for (int tile = 0; tile < kChannelTiles; ++tile) set_accumulator(kSums + tile, Floats(0.0));

  int first_address = kStepKeys;
  [[dont_unroll]] for (int first_key = key_begin; first_key < key_end; first_key += kStepKeys) {
    const int next_key = first_key + kStepKeys;
    stage(key_end - first_key);
    fetch(first_address);
    barrier();
    first_address += kStepKeys;
    if (first_address == kThreads) {
      first_address = 0;
      store_addresses(task, location);
      location = locate_key(task, next_key + kStepKeys + kThreads + thread_index());
    }
    if (subgroupAny(has_rows && row.query.visible_begin < next_key && row.query.visible_end > first_key)) {
      compute_logits();
      const bool is_all_visible =
          subgroupAll(row.query.visible_begin <= first_key && row.query.visible_end >= next_key);
      const bool rescales = subgroupAny(needs_rescale(scaling));
      if (any(bvec3(scaling.is_early, !is_all_visible, rescales))) update_row_maxima(row, first_key, scaling);
      accumulate_values(0, scaling, converts_in_place);
      if (kKeyTiles == 4) accumulate_values(kLastPair, scaling, converts_in_place);
    }
    barrier();
  }
  if (has_rows) finish(task, row, scaling);
}
