// Top-k of a row of up to 1024 values by one warp, as a two-level tournament.
//
// The row is cut into groups of 32 consecutive values, one value a lane, and one lane remembers
// each group's best key. A round finds the best group, then the best value in it, and replays that
// group alone, so it costs the same few instructions whatever the row's width.
#pragma once

#include <bit>
#include <cstdint>

#include "core/rows.h"
#include "device/order.cuh"
#include "device/pack.cuh"

namespace hpc {

// Calls body.operator()<kGroups>() with enough groups for the width.
template <class Body>
void dispatch_groups(int width, Body&& body) {
  const int groups = std::bit_ceil<unsigned>(ceil_div(width, kWarpSize));
  dispatch_value<1, 2, 4, 8, 16, 32>(groups, body);
}

template <int kGroups>
class WarpSelect {
 public:
  static constexpr int kCapacity = kGroups * kWarpSize;

  // The shared memory that one warp needs.
  static constexpr __host__ __device__ int shared_words(int k) { return kCapacity + k; }

  template <class T>
  __device__ __forceinline__ WarpSelect(const T* row, int64_t step, int width) : width_(width) {
    const T* address = row + lane_ * step;
    T loaded[kGroups];
#pragma unroll
    for (int group = 0; group < kGroups; ++group, address += kWarpSize * step) {
      loaded[group] = holds(group) ? *address : T{};
    }
#pragma unroll
    for (int group = 0; group < kGroups; ++group)
      values_[group] = static_cast<float>(loaded[group]);
  }

  // Calls visit(value) for each of this lane's values.
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (holds(group)) visit(values_[group]);
    }
  }

  // Returns the indices of the k best values, best first and lower index first among equals. They
  // lie in `shared`, which is this warp's own. The whole warp must call it, with k <= width.
  __device__ __forceinline__ const uint32_t* select(int k, Order order, uint32_t* shared) const {
    // Shared memory serves as registers that can be indexed at run time: no lane reads another's.
    uint32_t* keys = shared + lane_;
    uint32_t* chosen = shared + kCapacity;
    // Groups take seats in reverse: the highest set bit is found in one instruction, the lowest in
    // two.
    uint32_t group_best = kNoKey;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const int seat = kGroups - 1 - group;
      const uint32_t key = holds(group) ? order.key(values_[group]) : kNoKey;
      keys[seat * kWarpSize] = key;
      const uint32_t best = __reduce_max_sync(kFullWarp, key);
      if (kGroups == 1 || lane_ == seat) group_best = best;
    }

    const uint32_t lower_lanes = (1u << lane_) - 1;
#pragma unroll 4
    for (int rank = 0; rank < k; ++rank) {
      uint32_t best = group_best;
      int seat = 0;
      if constexpr (kGroups > 1) {
        best = __reduce_max_sync(kFullWarp, group_best);
        seat = highest_bit(__ballot_sync(kFullWarp, group_best == best));
      }
      uint32_t key = keys[seat * kWarpSize];
      const uint32_t ties = __ballot_sync(kFullWarp, key == best);
      if (key == best && (ties & lower_lanes) == 0) {
        chosen[rank] = (kGroups - 1 - seat) * kWarpSize + lane_;
        keys[seat * kWarpSize] = key = kNoKey;
      }
      const uint32_t runner_up = __reduce_max_sync(kFullWarp, key);
      if (kGroups == 1 || lane_ == seat) group_best = runner_up;
    }
    __syncwarp();
    return chosen;
  }

 private:
  // dispatch_groups picks the fewest groups, so the first half of them are full.
  __device__ __forceinline__ bool holds(int group) const {
    return group < kGroups / 2 || group * kWarpSize + lane_ < width_;
  }

  static __device__ __forceinline__ int highest_bit(uint32_t mask) {
    int position;
    asm("bfind.u32 %0, %1;" : "=r"(position) : "r"(mask));
    return position;
  }

  const int lane_ = threadIdx.x % kWarpSize;
  const int width_;
  float values_[kGroups];
};

}  // namespace hpc
