#include "plan/windows.h"

#include <optional>

namespace cascadekv::planner {
namespace {

/// A step of the staircase: the requests that start at the same key.
struct Step {
  int32_t first_key;
  Interval members;
  int32_t queries;
};

/// Covers a staircase greedily. The rectangle that saves the most leaves one smaller staircase to its left
/// and one below it, and those are covered in the same way.
class Staircase {
 public:
  Staircase(const Costs& costs, Share share, std::vector<Rectangle>& rectangles)
      : costs_(costs), share_(share), rectangles_(rectangles) {}

  /// Covers the keys before `end`, with at most `limit` rectangles for each request.
  void cover(std::span<const Step> steps, int32_t end, int32_t limit) {
    while (limit > 1) {
      const std::optional<size_t> corner = best_corner(steps, end);
      if (!corner) break;
      const Step& last = steps[*corner];
      cover(steps.first(*corner), last.first_key, limit - 1);
      rectangles_.push_back({{steps.front().members.begin, last.members.end}, {last.first_key, end}});
      steps = steps.subspan(*corner + 1);
    }
    for (const Step& step : steps) rectangles_.push_back({step.members, {step.first_key, end}});
  }

 private:
  /// The last step of the rectangle that saves the most over each step reading alone, if any saves something.
  [[nodiscard]] std::optional<size_t> best_corner(std::span<const Step> steps, int32_t end) const {
    std::optional<size_t> best;
    double best_saving = 0;
    double per_key_alone = 0;
    int32_t queries = 0;
    for (size_t index = 0; index < steps.size(); ++index) {
      const Step& step = steps[index];
      per_key_alone += costs_.per_key(step.queries);
      queries += step.queries;
      if (index == 0) continue;
      // The steps stop reading these keys alone, but each request of an earlier step gains a segment.
      const int32_t keys = end - step.first_key;
      double saving = 0;
      if (share_ == Share::always) {  // Counted in reads of a key, with one for a segment.
        saving = static_cast<double>(index) * keys - (step.members.begin - steps.front().members.begin);
      } else {
        const double together = costs_.per_key(queries) * round_up(keys, costs_.machine().key_step);
        const double new_segments = costs_.per_segment(queries) - costs_.per_segment(step.queries);
        saving = per_key_alone * keys - together - new_segments;
      }
      if (saving > best_saving) {
        best = index;
        best_saving = saving;
      }
    }
    return best;
  }

  const Costs& costs_;
  Share share_;
  std::vector<Rectangle>& rectangles_;
};

}  // namespace

WindowCover cover_windows(std::span<const int32_t> members, Interval keys, const Requests& requests,
                          const Costs& costs, Share share) {
  const auto first_key = [&](int32_t member) {
    return std::max(keys.begin, requests.list[member].first_key);
  };
  WindowCover cover;
  for (const int32_t member : members) {
    if (first_key(member) < keys.end) cover.members.push_back(member);
  }
  std::ranges::stable_sort(cover.members, {}, first_key);

  std::vector<Step> steps;
  for (int32_t index = 0; index < std::ssize(cover.members); ++index) {
    const int32_t member = cover.members[index];
    if (steps.empty() || steps.back().first_key != first_key(member)) {
      steps.push_back({first_key(member), {index, index}, 0});
    }
    ++steps.back().members.end;
    steps.back().queries += requests.list[member].queries;
  }
  Staircase(costs, share, cover.rectangles).cover(steps, keys.end, kMaxRectanglesPerRequest);
  return cover;
}

}  // namespace cascadekv::planner
