// Both passes of tree attention against float64, over random trees, dtypes, options and strides.
#include <cmath>
#include <numeric>

#include "support/device_test.h"
#include "support/guarded.h"

namespace cascadekv::test {
namespace {

using Integers = std::vector<int32_t>;

/// Host arrays, and for each token the one before it in its sequences, or -1.
struct Training {
  Integers previous;
  Buffer q;
  Buffer k;
  Buffer v;
  Buffer grad_out;
  TreeOptions options;
};

/// In row-major order.
struct Answers {
  Values out;
  Values grad_q;
  Values grad_k;
  Values grad_v;
};

Answers answers_to(const Training& given) {
  const Values q = values_of(given.q);
  const Values k = values_of(given.k);
  const Values v = values_of(given.v);
  const Values grad_out = values_of(given.grad_out);
  const int64_t q_heads = given.q.shape[1];
  const int64_t kv_heads = given.k.shape[1];
  const int64_t qk_dim = given.q.shape[2];
  const int64_t v_dim = given.v.shape[2];
  const double scale = 1 / std::sqrt(qk_dim);
  const double cap = given.options.softcap.value_or(1e12);
  const auto dot = [](const Values& a, int64_t row_a, const Values& b, int64_t row_b, int64_t dim) {
    return std::inner_product(&a[row_a * dim], &a[row_a * dim] + dim, &b[row_b * dim], 0.0);
  };
  const auto add = [](Values& a, int64_t row_a, double factor, const Values& b, int64_t row_b, int64_t dim) {
    for (int64_t channel = 0; channel < dim; ++channel)
      a[row_a * dim + channel] += factor * b[row_b * dim + channel];
  };

  Answers answers{Values(grad_out.size()), Values(q.size()), Values(k.size()), Values(v.size())};
  for (int64_t query = 0; query < given.q.shape[0] * q_heads; ++query) {
    std::vector<std::pair<int64_t, double>> logits;  // By key.
    double total = 0;
    for (int64_t token = query / q_heads; token >= 0 && std::ssize(logits) != given.options.window;
         token = given.previous[token]) {
      const int64_t key = token * kv_heads + query % q_heads / (q_heads / kv_heads);
      logits.emplace_back(key, cap * std::tanh(scale * dot(q, query, k, key, qk_dim) / cap));
      total += std::exp(logits.back().second);
    }
    for (const auto& [key, logit] : logits) add(answers.out, query, std::exp(logit) / total, v, key, v_dim);
    const double delta = dot(grad_out, query, answers.out, query, v_dim);
    for (const auto& [key, logit] : logits) {
      const double weight = std::exp(logit) / total;
      const double slope = scale * (1 - std::pow(logit / cap, 2));
      const double grad_product = slope * weight * (dot(grad_out, query, v, key, v_dim) - delta);
      add(answers.grad_q, query, grad_product, k, key, qk_dim);
      add(answers.grad_k, key, grad_product, q, query, qk_dim);
      add(answers.grad_v, key, weight, grad_out, query, v_dim);
    }
  }
  return answers;
}

double relative_error(const Tensor& actual, const Values& expected) {
  const Values values = values_of(actual);
  double error = 0;
  double size = 0;
  for (size_t index = 0; index < values.size(); ++index) {
    error += std::pow(values[index] - expected[index], 2);
    size += std::pow(expected[index], 2);
  }
  return std::sqrt(error / size);
}

double gradient_tolerance(DType dtype) {
  if (dtype == DType::float32) return 1e-4;
  return dtype == DType::float16 ? 2e-3 : 1.6e-2;
}

class RandomTrees : public DeviceTest {
 protected:
  Tree draw_tree(Integers& previous) {
    Integers lengths;
    Integers parents;
    Integers last_tokens;
    const int32_t nodes = random.pick({1, 4, 25});
    const int32_t reach = random.pick({1, 3, nodes});
    for (int32_t node = 0; node < nodes; ++node) {
      lengths.push_back(random.between(node == 0 ? 8 : 0, 250 / nodes));
      parents.push_back(random.between(std::max(-1, node - reach), node - 1));
      int32_t last = parents.back() < 0 ? -1 : last_tokens[parents.back()];
      for (int32_t token = 0; token < lengths.back(); ++token) {
        previous.push_back(last);
        last = static_cast<int32_t>(previous.size()) - 1;
      }
      last_tokens.push_back(last);
    }
    return {lengths, parents};
  }

  Training draw_arrays(const Integers& previous, DType dtype, int64_t qk_dim, int64_t v_dim) {
    const int64_t tokens = std::ssize(previous);
    const int64_t kv_heads = random.pick({1, 2});
    const int64_t q_heads = kv_heads * random.pick({1, 3});
    return {previous,
            random.normal({tokens, q_heads, qk_dim}, dtype),
            random.normal({tokens, kv_heads, qk_dim}, dtype),
            random.normal({tokens, kv_heads, v_dim}, dtype),
            random.normal({tokens, q_heads, v_dim}, dtype),
            {}};
  }

  Training draw_training(const Integers& previous) {
    const DType dtype = random.pick({DType::float16, DType::bfloat16, DType::float32});
    const int qk_dim = random.pick({7, 64, 96, 128, 136});
    Training training = draw_arrays(previous, dtype, qk_dim, random.pick({qk_dim, qk_dim, 40}));
    if (random.chance(0.3)) training.options.window = random.between(3, 60);
    if (random.chance(0.3)) training.options.softcap = random.uniform(1, 5);
    training.options.deterministic = random.chance(0.3);
    return training;
  }

  /// Returns the family that ran the backward pass.
  static std::string_view check_both_passes(const Tree& tree, const Training& given, Stage stage,
                                            DType gradient_dtype) {
    const DType dtype = given.q.dtype;
    const Tensor q = stage.place(given.q);
    const Tensor k = stage.place(given.k);
    const Tensor v = stage.place(given.v);
    const State state = stage.place(Result::blank(shape_of(given.grad_out), dtype, kHost));
    const auto blank = [&](const Tensor& like) {
      return stage.place(filled(kNan, shape_of(like), gradient_dtype));
    };
    const Gradients gradients{blank(q), blank(k), blank(v)};
    tree_attention(q, k, v, tree, {state.out, state.lse}, given.options);
    const KernelChoice kernel = tree_attention_backward(q, k, v, tree, state, {stage.place(given.grad_out)},
                                                        gradients, given.options);

    const Answers answers = answers_to(given);
    EXPECT_LE(relative_error(state.out, answers.out), gradient_tolerance(dtype) / 2);
    EXPECT_LE(relative_error(gradients.q, answers.grad_q), gradient_tolerance(dtype));
    EXPECT_LE(relative_error(gradients.k, answers.grad_k), gradient_tolerance(dtype));
    EXPECT_LE(relative_error(gradients.v, answers.grad_v), gradient_tolerance(dtype));
    EXPECT_TRUE(stage.has_intact_guards());
    return kernel.family;
  }
};

CASCADEKV_INSTANTIATE(Seeded, RandomTrees, on_each_family());

TEST_P(RandomTrees, BothPasses) {
  if (device.kind == DeviceKind::vulkan) GTEST_SKIP() << "it has no backward pass";
  in_random_rounds([&] {
    Integers previous;
    const Tree tree = draw_tree(previous);
    const Training given = draw_training(previous);
    check_both_passes(tree, given, Stage(device, random), random.pick({given.q.dtype, DType::float32}));
  });
}

/// On a GPU, several blocks share the prompt's queries, and dS is far below float16's least normal number.
TEST_P(RandomTrees, ALongPromptWithSmallGradients) {
  if (device.kind == DeviceKind::vulkan) GTEST_SKIP() << "it has no backward pass";
  constexpr int32_t kPrompt = 1100;
  constexpr int32_t kCompletion = 150;
  Integers previous(kPrompt + 3 * kCompletion);
  std::iota(previous.begin(), previous.end(), -1);
  for (const int32_t later : {1, 2}) previous[kPrompt + later * kCompletion] = kPrompt - 1;
  const Tree tree(Integers{kPrompt, kCompletion, kCompletion, kCompletion}, Integers{-1, 0, 0, 0});
  Training given = draw_arrays(previous, DType::float16, device.kind == DeviceKind::cuda ? 72 : 32, 32);
  Values small = values_of(given.grad_out);
  for (double& value : small) value *= 1e-5;
  given.grad_out = array_of(small, shape_of(given.grad_out), DType::float16);
  check_both_passes(tree, given, Stage(device, random, Spacing::aligned), DType::float32);
  if (device.kind != DeviceKind::cuda) return;
  given.options = {.window = 300, .deterministic = false};
  check_both_passes(tree, given, Stage(device, random, Spacing::aligned), DType::float32);
}

using TrainingCases = RandomTrees;
CASCADEKV_INSTANTIATE(Small, TrainingCases, matrix_on_each_family("training"));

TEST_P(TrainingCases, BothPasses) {
  if (device.kind == DeviceKind::vulkan) GTEST_SKIP() << "it has no backward pass";
  const auto [qk_dim, v_dim] = cell().pair("dims");
  Integers previous;
  const Tree tree = draw_tree(previous);
  Training given = draw_arrays(previous, cell().dtype(), qk_dim, v_dim);
  if (cell().word("form") == "windowed") {
    given.options.window = 40;
    given.options.softcap = 3;
  }
  given.options.deterministic = random.chance(0.5);
  const std::string_view family =
      check_both_passes(tree, given, Stage(device, random, Spacing::aligned), cell().dtype());
  // At dim 256, some cards lack the shared memory, but none that has the Hopper kernel.
  const int widest = GetParam().family == "hopper" ? 256 : 128;
  if (cell().dtype() != DType::float32 && qk_dim % 8 == 0 && qk_dim <= widest) {
    EXPECT_EQ(family, GetParam().family);
  }
}

TEST(Tree, KnowsItsPositions) {
  EXPECT_EQ(Tree(Integers{2, 0, 1, 2}, Integers{-1, 0, -1, 1}).positions(), (Integers{0, 1, 0, 2, 3}));
}

TEST(Tree, AGradientMayNotOverlapAnInput) {
  const Tree tree(Integers{3}, Integers{-1});
  const auto array = [] { return filled(1, {3, 1, 8}, DType::float32); };
  const Buffer q = array();
  const Buffer grad_k = array();
  const Buffer grad_v = array();
  const Result state = Result::blank({3, 1, 8}, DType::float32, kHost);
  EXPECT_THROW(tree_attention_backward(q, q, q, tree, state.state(), {q}, {q, grad_k, grad_v}), ValueError);
  EXPECT_TRUE(same_bits(q, grad_k));
}

}  // namespace
}  // namespace cascadekv::test
