// Keeps requests apart where their sliding windows start at different keys of one segment.
//
// A kernel masks a key by giving it the weight 0, and 0 * inf is NaN. So a tile must read no key before the
// window of any of its requests: that key may belong to another request. The visible keys form a staircase,
// which is covered with rectangles:
//
//     request 0    bbbbbbbbAAAAAAAAAAAA      A: shared by requests 0 to 2
//     request 1        ccccAAAAAAAAAAAA      b, c, d: each read by one request
//     request 2            AAAAAAAAAAAA
//     request 3                      dd
#pragma once

#include <span>
#include <vector>

#include "plan/costs.h"
#include "plan/requests.h"

namespace cascadekv::planner {

/// A request is in at most this many rectangles of one segment, however many steps the staircase has.
inline constexpr int32_t kMaxRectanglesPerRequest = 4;

/// Requests that may share tiles, because none of their windows starts after keys.begin.
struct Rectangle {
  Interval members;  ///< Into WindowCover::members.
  Interval keys;     ///< Positions; never empty.
};

struct WindowCover {
  std::vector<int32_t> members;       ///< The requests that see some of the keys, by their first key.
  std::vector<Rectangle> rectangles;  ///< A request's hold each key that it sees once, in order of position.
};

/// Shares what the costs say is worth a partial state, or with Share::always, whatever saves reads.
WindowCover cover_windows(std::span<const int32_t> members, Interval keys, const Requests& requests,
                          const Costs& costs, Share share);

}  // namespace cascadekv::planner
