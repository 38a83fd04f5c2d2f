// Top-k of a row of up to 1024 values by one warp, as a two-level tournament.
//
// The row is cut into groups of 32 consecutive values, one value a lane, and one lane remembers
// each group's best key. A round finds the best group, then the best value in it, and replays that
// group alone, so it costs the same few instructions whatever the row's width.
#pragma once

#include <bit>
#include <cstdint>

#include "core/launch.cuh"
#include "core/rows.h"
#include "device/order.cuh"
#include "device/pack.cuh"

namespace hpc {

constexpr int kSelectWarps = 4;
constexpr int kSelectThreads = kSelectWarps * kWarpSize;

inline LaunchShape warp_for_each_row(int64_t rows, int shared_bytes = 0) {
  return {ceil_div(rows, kSelectWarps), kSelectThreads, shared_bytes};
}

__device__ __forceinline__ int64_t row_of_warp() {
  return int64_t{blockIdx.x} * kSelectWarps + threadIdx.x / kWarpSize;
}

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
  // For launch bounds. Left to itself, the compiler saves registers by loading one group at a time.
  static constexpr int kResidentBlocks = kGroups == 32 ? 5 : (kGroups == 16 ? 8 : 12);

  static LaunchShape launch_shape(int64_t rows, int k) {
    return warp_for_each_row(rows, kSelectWarps * (kCapacity + k) * sizeof(uint32_t));
  }

  template <class T>
  __device__ __forceinline__ WarpSelect(const T* row, int64_t step, int width) : width_(width) {
    // A constant step turns address arithmetic into immediate offsets.
    if (step == 1) {
      load(row, 1);
    } else {
      load(row, step);
    }
  }

  // Returns the indices of the k best values, best first and lower index first among equals. They
  // lie in the block's dynamic shared memory. The whole warp must call it, with k <= width.
  __device__ __forceinline__ const uint32_t* select(int k, Order order) const {
    extern __shared__ uint32_t block_words[];
    uint32_t* shared = block_words + threadIdx.x / kWarpSize * (kCapacity + k);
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
  // Lanes past the end read the last value: loads under many predicates wait for each other.
  template <class T>
  __device__ __forceinline__ void load(const T* row, int64_t step) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const uint32_t index = group * kWarpSize + lane_;
      values_[group] =
          static_cast<float>(row[(group < kGroups / 2 ? index : min(index, width_ - 1u)) * step]);
    }
  }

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
