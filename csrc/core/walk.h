// Where a strided tensor keeps the element with a given flat index.
#pragma once

#include <cstdint>

#include "core/dtype.h"

namespace hpc {

// These structs are filled in Python, once for each plan: hpc_ops/elementwise/walks.py mirrors
// them.

// A dimension other than the outermost. Dividing by its size is a multiplication and a shift.
struct Wrap {
  uint64_t size;
  uint64_t reciprocal;
  int64_t jump;  // The bytes to add each time the dimension wraps round.
  uint32_t shift;
  uint32_t near_reciprocal;  // Of min(size, kNearSize), scaled by 2^kNearShift.
};

constexpr int kMaxWraps = 5;
constexpr uint32_t kNearSize = 1024;
constexpr int kNearShift = 21;

// How a pack of consecutive elements lies in memory.
enum class Access : int {
  kScattered,  // Anywhere.
  kPacked,     // Side by side, and aligned.
  kRuns,       // In at most two runs along the innermost dimension.
  kTurned,     // Across a tile, whose lines are packed the other way. Needs kTurnedPacks.
};

constexpr int kTurnedPacks = 4;

constexpr int64_t kUneven = -1;

struct Walk {
  int64_t step;     // The bytes between neighbours in the innermost dimension.
  int64_t spacing;  // The bytes between a lane's packs in a Span, or kUneven if that varies.
  Access access;
  int16_t wrap_count;
  int16_t turned_shift;  // A turned tile has 2^turned_shift lines.
  Wrap wraps[kMaxWraps];
};

// In the order of ALGORITHMS in hpc_ops/elementwise/map_plans.py.
enum class MapAlgorithm : int { kNaive, kGridStride, kStrided, kVectorized };

constexpr int kMaxMapInputs = 3;

struct MapPlan {
  int64_t count;
  MapAlgorithm algorithm;
  int threads;
  int packs;
  int resident_blocks;
  DType dtypes[1 + kMaxMapInputs];  // The outputs', then each input's.
  Walk walks[1 + kMaxMapInputs];
};
static_assert(sizeof(MapPlan) == 776);

// One elementwise launch. Where there are two outputs, they have the same dtype and layout.
struct MapCall {
  const MapPlan* plan;  // In host memory.
  void* outputs[2];
  const void* inputs[kMaxMapInputs];
};

}  // namespace hpc
