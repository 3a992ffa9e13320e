// Attention on cooperative matrices. A workgroup stages K and V in shared memory, with the next step's loads
// in flight meanwhile, and each of its subgroups owns kM rows.
//
// Vulkan does not say which lane holds which element of a matrix, so work on single rows goes through shared
// memory. Few steps need any: a row's peak only has to be near its greatest score, and is raised when some
// score passes it by kHeadroom.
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

// RoundingModeRTE for float16.
spirv_execution_mode(capabilities = [4467], 4462, 16);

layout(constant_id = 5) const int kPaddedDim = 128;  // A multiple of 32.
layout(constant_id = 6) const int kDim = 128;
layout(constant_id = 7) const int kStepKeys = 32;  // At most half of kThreads.
layout(constant_id = 8) const int kM = 16;
layout(constant_id = 9) const int kN = 16;
layout(constant_id = 10) const int kK = 16;
layout(constant_id = 11) const bool kEditsScores = false;  // There is a softcap or a mask.
layout(constant_id = 12) const bool kIsSoftware = false;

#define Left coopmat<Operand, gl_ScopeSubgroup, kM, kK, gl_MatrixUseA>
#define Right coopmat<Operand, gl_ScopeSubgroup, kK, kN, gl_MatrixUseB>
#define Floats coopmat<float, gl_ScopeSubgroup, kM, kN, gl_MatrixUseAccumulator>
#define Halves coopmat<float16_t, gl_ScopeSubgroup, kM, kN, gl_MatrixUseAccumulator>
const int kByRows = gl_CooperativeMatrixLayoutRowMajor;
const int kByColumns = gl_CooperativeMatrixLayoutColumnMajor;

// A key at the peak weighs 2^kWeightBits, or else float16 would round a long tail behind it to zero.
const float kWeightBits = 12.0;
const float kHeadroom = 3.9;
// The peak of a row that has seen no key.
const float kLowest = -3.4028234e38;
// float8 is staged 256 times too small.
const float kStagedScale = kInputType == kFloat8 ? 256.0 : 1.0;

const int kLanes = kThreads / (kRows / kM);
const int kLanesPerRow = kLanes / kM;  // 1, 2 or 4.
const int kOwnQuads = kN / 4 / kLanesPerRow;
// 2 or 4. Code for each is spelled out, since a loop with a barrier in it may not be unrolled.
const int kKeyTiles = kStepKeys / kN;
const int kChannelTiles = kPaddedDim / kN;
// An octet is eight channels, and fills one uvec4 once staged. An odd pitch spreads rows over the banks.
const int kOctets = kPaddedDim / 8;
const int kPitch = kOctets + 1;
const int kOwnOctets = (kStepKeys * kOctets + kThreads - 1) / kThreads;
const int kScratchPitch = kN / 4 + 1;
const int kKeyTile = 0;
const int kValueTile = kStepKeys * kPitch;

// A step's K and V. The queries pass through it first, and the sums last.
shared uvec4 tiles[(kRows > 2 * kStepKeys ? kRows : 2 * kStepKeys) * kPitch];
// For each row, one matrix of floats or of weights.
shared uvec4 scratch[kRows * kScratchPitch];
// Where the next kThreads keys are, in K and in V.
shared u64vec2 addresses[kThreads];

Left queries[kPaddedDim / kK];
Floats scores[kKeyTiles];
float peak;  // Of own_row().

// The matrices that last from step to step, as this lane's elements of them. Given whole matrices that change
// under a condition, NVIDIA's compiler keeps two copies and spills.
const int kSums = 0;
const int kPeaks = kChannelTiles;  // Equal along each row.
const int kTotals = kPeaks + 1;    // A row's total is spread over its columns.
float kept[kTotals + 1][kN];

#define FOR_EACH(element) [[unroll]] for (int element = 0; element < scores[0].length(); ++element)

void keep(int index, Floats matrix) { FOR_EACH(element) kept[index][element] = matrix[element]; }

Floats kept_matrix(int index) {
  Floats matrix = Floats(0.0);
  FOR_EACH(element) matrix[element] = kept[index][element];
  return matrix;
}

int first_row() { return int(gl_SubgroupID) * kM; }
// In work on single rows, kLanesPerRow lanes share a row and take its quads or octets in turn.
int own_row() { return first_row() + quotient(int(gl_SubgroupInvocationID), kLanesPerRow); }
int own_turn() { return remainder(int(gl_SubgroupInvocationID), kLanesPerRow); }

// lavapipe takes a subgroup's barrier for the workgroup's. Its lanes are one vector, and need none.
void meet_lanes() {
  if (kIsSoftware) {
    subgroupMemoryBarrierShared();
  } else {
    subgroupBarrier();
  }
}

layout(buffer_reference, buffer_reference_align = 8) readonly buffer NarrowOctet { uvec2 bits; };
layout(buffer_reference, buffer_reference_align = 16) readonly buffer WideOctet { uvec4 bits; };

// An octet as it is stored. Channels past the dim are 0.
uvec4 load_octet(uint64_t address, int64_t quad_stride, int dtype, int octet) {
  const int count = kDim - 8 * octet;
  if (kDim < kPaddedDim && count <= 0) return uvec4(0);
  if (kRun == 8) {
    address += uint(8 * size_of(dtype) * octet);
    return dtype == kFloat8 ? uvec4(NarrowOctet(address).bits, 0, 0) : WideOctet(address).bits;
  }
  address = advanced(address, 2 * octet * quad_stride, dtype);
  const uvec4 low = load_quad_bits(address, dtype, count, kRun == 4);
  uvec4 high = uvec4(0);
  if (count > 4) high = load_quad_bits(advanced(address, quad_stride, dtype), dtype, count - 4, kRun == 4);
  return dtype == kFloat8 ? uvec4(low.x, high.x, 0, 0) : uvec4(low.xy, high.xy);
}

uvec4 as_operands(uvec4 stored) {
  if (kInputType != kFloat8) return stored;
  uvec4 pairs = uvec4(float8_quad_as_halves(stored.x), float8_quad_as_halves(stored.y));
  if (kOperandType == kFloat16) return pairs;
  [[unroll]] for (int pair = 0; pair < 4; ++pair) {
    const uvec2 wide = floatBitsToUint(unpackHalf2x16(pairs[pair]));
    pairs[pair] = (wide.x >> 16) | (wide.y & 0xFFFF0000u);
  }
  return pairs;
}

// The key and the octet of a thread's `index`-th share of a step.
ivec2 share_of(int index) {
  if (kThreads % kOctets == 0) {
    const int key = quotient(thread_index(), kOctets) + index * (kThreads / kOctets);
    return ivec2(key, remainder(thread_index(), kOctets));
  }
  const int flat_index = thread_index() + index * kThreads;
  return ivec2(quotient(flat_index, kOctets), remainder(flat_index, kOctets));
}

bool is_in_step(ivec2 share) { return kStepKeys * kOctets % kThreads == 0 || share.x < kStepKeys; }

uvec4 fetched_keys[kOwnOctets];
uvec4 fetched_values[kOwnOctets];

// `listed` is where the step's keys begin among the addresses. K and V go together, because a compiler may
// only be able to wait for all loads at once.
void fetch(int listed) {
  [[unroll]] for (int index = 0; index < kOwnOctets; ++index) {
    const ivec2 share = share_of(index);
    if (!is_in_step(share)) continue;
    const u64vec2 both = addresses[listed + share.x];
    fetched_keys[index] = load_octet(both.x, arguments.k.quad_stride, kInputType, share.y);
    fetched_values[index] = load_octet(both.y, arguments.v.quad_stride, kInputType, share.y);
  }
}

// The repeats that fill up a last step get values of 0, since a weight of 0 turns an infinity into NaN.
void stage(int keys) {
  [[unroll]] for (int index = 0; index < kOwnOctets; ++index) {
    const ivec2 share = share_of(index);
    if (!is_in_step(share)) continue;
    tiles[kKeyTile + share.x * kPitch + share.y] = as_operands(fetched_keys[index]);
    tiles[kValueTile + share.x * kPitch + share.y] = as_operands(fetched_values[index]);
  }
  if (keys >= kStepKeys) return;
  [[unroll]] for (int index = 0; index < kOwnOctets; ++index) {
    const ivec2 share = share_of(index);
    if (is_in_step(share) && share.x >= keys) tiles[kValueTile + share.x * kPitch + share.y] = uvec4(0);
  }
}

void list_addresses(Task task, Place place) {
  addresses[thread_index()] =
      u64vec2(address_in(arguments.k, task, place), address_in(arguments.v, task, place));
}

void load_queries(Row row) {
  const uint64_t address = address_in(arguments.q, row.query.row, row.head);
  [[unroll]] for (int first = 0; first < kOctets; first += kLanesPerRow) {
    const int octet = first + own_turn();
    tiles[own_row() * kPitch + octet] = load_octet(address, 4, kOperandType, octet);
  }
  meet_lanes();
  [[unroll]] for (int tile = 0; tile < kPaddedDim / kK; ++tile) {
    coopMatLoad(queries[tile], tiles, first_row() * kPitch + tile * kK / 8, kPitch, kByRows);
  }
}

void multiply_keys() {
  [[unroll]] for (int tile = 0; tile < kKeyTiles; ++tile) scores[tile] = Floats(0.0);
  [[unroll]] for (int depth = 0; depth < kPaddedDim / kK; ++depth) {
    [[unroll]] for (int tile = 0; tile < kKeyTiles; ++tile) {
      Right keys;
      coopMatLoad(keys, tiles, kKeyTile + tile * kN * kPitch + depth * kK / 8, kPitch, kByColumns);
      scores[tile] = coopMatMulAdd(queries[depth], keys, scores[tile]);
    }
  }
}

// A matrix goes into the scratch, own_quad() reaches its rows there, and it comes out again.
void to_scratch(Floats matrix) {
  coopMatStore(matrix, scratch, first_row() * kScratchPitch, kScratchPitch, kByRows);
  meet_lanes();
}

int own_quad(int quad) { return own_row() * kScratchPitch + own_turn() * kOwnQuads + quad; }

Floats from_scratch() {
  Floats matrix;
  meet_lanes();
  coopMatLoad(matrix, scratch, first_row() * kScratchPitch, kScratchPitch, kByRows);
  meet_lanes();
  return matrix;
}

Floats along_rows(float value) {
  [[unroll]] for (int quad = 0; quad < kOwnQuads; ++quad) {
    scratch[own_quad(quad)] = uvec4(floatBitsToUint(value));
  }
  return from_scratch();
}

// How products become scores: times `scale` if they are edited, and then times `to_log2` in the exponent.
struct Units {
  bool is_scaled;
  float scale;
  float to_log2;
};

// For this lane.
bool passes_peaks(Units units) {
  float excess = -kInfinity;
  FOR_EACH(element) {
    float top = scores[0][element];
    [[unroll]] for (int tile = 1; tile < kKeyTiles; ++tile) top = max(top, scores[tile][element]);
    excess = max(excess, top - kept[kPeaks][element]);
  }
  return excess * units.to_log2 > kHeadroom;
}

// Hides and edits one matrix of scores, and returns the greatest of this lane's.
float settle_tile(int tile, Row row, int first_key, Units units) {
  float top = kLowest;
  to_scratch(scores[tile]);
  [[unroll]] for (int quad = 0; quad < kOwnQuads; ++quad) {
    vec4 four = uintBitsToFloat(scratch[own_quad(quad)]) * units.scale;
    [[unroll]] for (int column = 0; column < 4; ++column) {
      const int key = first_key + tile * kN + 4 * (own_turn() * kOwnQuads + quad) + column;
      if (!sees(row, key)) {
        four[column] = -kInfinity;
      } else if (kEditsScores) {
        four[column] = edited(four[column], row, key);
      }
      top = max(top, four[column]);
    }
    scratch[own_quad(quad)] = floatBitsToUint(four);
  }
  scores[tile] = from_scratch();
  return top;
}

// Settles a step's scores, and raises the peaks to them.
void settle_rows(Row row, int first_key, Units units) {
  float top = max(peak, max(settle_tile(0, row, first_key, units), settle_tile(1, row, first_key, units)));
  if (kKeyTiles == 4) {
    top = max(top, max(settle_tile(2, row, first_key, units), settle_tile(3, row, first_key, units)));
  }
  if (kLanesPerRow > 1) top = max(top, subgroupShuffleXor(top, 1));
  if (kLanesPerRow > 2) top = max(top, subgroupShuffleXor(top, 2));
  precise const float drop = peak - top;
  const Floats decays = along_rows(exp2(drop * units.to_log2));
  peak = top;
  keep(kPeaks, along_rows(peak));
  FOR_EACH(element) kept[kTotals][element] *= decays[element];
  [[unroll]] for (int tile = 0; tile < kChannelTiles; ++tile) {
    FOR_EACH(element) kept[kSums + tile][element] *= decays[element];
  }
}

// NVIDIA's compiler may truncate in a conversion to bfloat16. A NaN that this loses is still in the total.
float rounded_to_bfloat16(float weight) {
  return uintBitsToFloat((floatBitsToUint(weight) + 0x8000u) & 0xFFFF0000u);
}

Floats weights_of(int tile, Units units) {
  Floats weights = Floats(0.0);
  FOR_EACH(element) {
    precise const float drop = scores[tile][element] - kept[kPeaks][element];
    const float weight = exp2(fma(drop, units.to_log2, kWeightBits));
    kept[kTotals][element] += weight;
    weights[element] = kOperandType == kFloat16 ? weight : rounded_to_bfloat16(weight);
  }
  return weights;
}

// Weights go into the scratch from `key` on, and come out as a left operand. No device has a bfloat16
// accumulator to store them from, so for that type each becomes the float16 that has its bits.
void store_weights(Floats weights, int key) {
  Halves halves = Halves(0.0);
  FOR_EACH(element) {
    float weight = weights[element];
    if (kOperandType == kBfloat16) weight = uintBitsToFloat(floatBitsToUint(weight) >> 3) * ldexp(1.0, 112);
    halves[element] = float16_t(weight);
  }
  coopMatStore(halves, scratch, first_row() * kScratchPitch + key / 8, kScratchPitch, kByRows);
}

Left load_weights(int key) {
  Left weights;
  coopMatLoad(weights, scratch, first_row() * kScratchPitch + key / 8, kScratchPitch, kByRows);
  return weights;
}

Left converted_in_place(Floats weights) {
  Left converted = Left(Operand(0.0));
  FOR_EACH(element) converted[element] = Operand(weights[element]);
  return converted;
}

// Whether each lane has the same elements of both matrices. The probe's are distinct, and exact in 16 bits.
bool can_convert_in_place() {
  if (kN != kK || queries[0].length() != scores[0].length()) return false;
  Floats probe = Floats(0.0);
  FOR_EACH(element) probe[element] = float(1 + element * kLanes + gl_SubgroupInvocationID);
  store_weights(probe, 0);
  meet_lanes();
  const Left loaded = load_weights(0);
  meet_lanes();
  bool agrees = true;
  FOR_EACH(element) agrees = agrees && float(loaded[element]) == probe[element];
  return subgroupAll(agrees);
}

void multiply_values(Left weights, int key) {
  [[unroll]] for (int tile = 0; tile < kChannelTiles; ++tile) {
    Right values;
    coopMatLoad(values, tiles, kValueTile + key * kPitch + tile * kN / 8, kPitch, kByRows);
    keep(kSums + tile, coopMatMulAdd(weights, values, kept_matrix(kSums + tile)));
  }
}

// For two matrices of scores.
void add_values(int first_tile, Units units, bool converts_in_place) {
  if (converts_in_place) {
    [[unroll]] for (int turn = 0; turn < 2; ++turn) {
      multiply_values(converted_in_place(weights_of(first_tile + turn, units)), (first_tile + turn) * kN);
    }
    return;
  }
  store_weights(weights_of(first_tile, units), 0);
  store_weights(weights_of(first_tile + 1, units), kN);
  meet_lanes();
  [[unroll]] for (int key = 0; key < 2 * kN; key += kK) {
    multiply_values(load_weights(key), first_tile * kN + key);
  }
  meet_lanes();
}

uint operand_pair(vec2 values) {
  if (kOperandType == kFloat16) return packFloat2x16(f16vec2(values));
  return narrowed(values.x, kBfloat16) | (narrowed(values.y, kBfloat16) << 16);
}

// As floats, half of a row's channels fit in its part of the tiles.
void stage_sums(int first_tile) {
  meet_lanes();
  [[unroll]] for (int tile = 0; tile < kChannelTiles / 2; ++tile) {
    const Floats sums = kept_matrix(kSums + first_tile + tile);
    coopMatStore(sums, tiles, first_row() * kPitch + tile * kN / 4, kPitch, kByRows);
  }
  meet_lanes();
}

// Writes the half of own_row() that is in the tiles. The usual cases need no branch for each quad.
void store_half(Ending ending, int first_channel) {
  const Target target = ending.target;
  const int own = own_row() * kPitch + own_turn();
  const int channel = first_channel + 4 * own_turn();
  const uint64_t address = advanced(target.address, channel, target.dtype);
  if (kDim == kPaddedDim && part.leg == 0 && is_whole_quad(address, target.dtype, 4)) {
    vec4 quads[kOctets / kLanesPerRow];
    [[unroll]] for (int turn = 0; turn < quads.length(); ++turn) {
      quads[turn] = uintBitsToFloat(tiles[own + turn * kLanesPerRow]) * target.factor;
    }
    if (target.dtype == kFloat32) {
      [[unroll]] for (int turn = 0; turn < quads.length(); ++turn) {
        Bits128(address + 16 * turn * kLanesPerRow).bits = floatBitsToUint(quads[turn]);
      }
    } else {
      [[unroll]] for (int turn = 0; turn < quads.length(); ++turn) {
        const uvec2 pairs = uvec2(operand_pair(quads[turn].xy), operand_pair(quads[turn].zw));
        Bits64(address + 8 * turn * kLanesPerRow).bits = pairs;
      }
    }
    return;
  }
  for (int quad = 0; quad < kOctets && channel + 4 * quad < kDim; quad += kLanesPerRow) {
    store_sums(ending, own_row(), channel + 4 * quad, uintBitsToFloat(tiles[own + quad]));
  }
}

void finish(Task task, Row row, Units units) {
  float total = 0.0;
  to_scratch(kept_matrix(kTotals));
  [[unroll]] for (int quad = 0; quad < kOwnQuads; ++quad) {
    total += dot(uintBitsToFloat(scratch[own_quad(quad)]), vec4(1));
  }
  if (kLanesPerRow > 1) total += subgroupShuffleXor(total, 1);
  if (kLanesPerRow > 2) total += subgroupShuffleXor(total, 2);
  const bool is_real = own_row() < task.rows;
  Ending ending;
  if (is_real) {
    const float unweighted = 1.0 / (1 << int(kWeightBits));
    const float sum_scale = unweighted * kStagedScale * cache_scale(arguments.v_scale, task);
    const float shift = peak * units.to_log2;
    ending = ending_of(task, row, own_row(), shift, total * unweighted, sum_scale, own_turn() == 0);
  }
  stage_sums(0);
  if (is_real) store_half(ending, 0);
  stage_sums(kChannelTiles / 2);
  if (is_real) store_half(ending, kPaddedDim / 2);
}

void main() {
  const Task task = own_task();
  const int key_begin = task.item.key_begin;
  const int key_end = task.item.key_end;
  if (key_begin >= key_end) return;
  const bool has_rows = first_row() < task.rows;
  const Row row = row_of(task, own_row());
  list_addresses(task, place_of(task, key_begin + thread_index()));
  barrier();
  fetch(0);
  Place place = place_of(task, key_begin + kThreads + thread_index());
  if (has_rows) load_queries(row);
  const bool converts_in_place = can_convert_in_place();
  barrier();

  // A positive scale keeps the order of the products, so it can wait for the exponent.
  const float scale = arguments.scale * kStagedScale * cache_scale(arguments.k_scale, task);
  const bool is_plain = !kEditsScores && scale > 1e-30 && scale < 1e30;
  const Units units = is_plain ? Units(false, 1.0, scale * kLog2E) : Units(true, scale, kLog2E);
  peak = kLowest;
  keep(kPeaks, Floats(kLowest));
  keep(kTotals, Floats(0.0));
  [[unroll]] for (int tile = 0; tile < kChannelTiles; ++tile) keep(kSums + tile, Floats(0.0));

  int listed = kStepKeys;
  [[dont_unroll]] for (int first_key = key_begin; first_key < key_end; first_key += kStepKeys) {
    const int next_key = first_key + kStepKeys;
    stage(key_end - first_key);
    fetch(listed);
    barrier();
    listed += kStepKeys;
    if (listed == kThreads) {
      listed = 0;
      list_addresses(task, place);
      place = place_of(task, next_key + kStepKeys + kThreads + thread_index());
    }
    if (subgroupAny(has_rows && row.query.visible_begin < next_key && row.query.visible_end > first_key)) {
      multiply_keys();
      const bool is_all_seen =
          subgroupAll(row.query.visible_begin <= first_key && row.query.visible_end >= next_key);
      const bool passes = subgroupAny(passes_peaks(units));
      if (any(bvec3(units.is_scaled, !is_all_seen, passes))) settle_rows(row, first_key, units);
      add_values(0, units, converts_in_place);
      if (kKeyTiles == 4) add_values(2, units, converts_in_place);
    }
    barrier();
  }
  if (has_rows) finish(task, row, units);
}
