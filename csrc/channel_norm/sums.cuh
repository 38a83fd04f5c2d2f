// What the passes sum over a channel, and how threads merge their shares. The order is fixed, so
// results repeat bit for bit.
#pragma once

#include "device/math.cuh"
#include "device/pack.cuh"

namespace hpc::channel_norm {

// Squares are taken about the mean, so a large mean costs the variance no digits.
struct Moments {
  float count, mean, squares;

  __device__ __forceinline__ void merge(const Moments& other) {
    const float total = count + other.count;
    const float share = count == 0.0f ? 1.0f : other.count * fast_reciprocal(total);
    const float gap = other.mean - mean;
    squares += other.squares + gap * (gap * (count * share));
    mean += gap * share;
    count = total;
  }

  __device__ __forceinline__ Moments from_lane_above(int distance) const {
    return {__shfl_down_sync(kFullWarp, count, distance),
            __shfl_down_sync(kFullWarp, mean, distance),
            __shfl_down_sync(kFullWarp, squares, distance)};
  }
};

// Of the gradient, and of its product with the normalized input.
struct GradientSums {
  float plain, product;

  __device__ __forceinline__ void merge(const GradientSums& other) {
    plain += other.plain;
    product += other.product;
  }

  __device__ __forceinline__ GradientSums from_lane_above(int distance) const {
    return {__shfl_down_sync(kFullWarp, plain, distance),
            __shfl_down_sync(kFullWarp, product, distance)};
  }

  __device__ __forceinline__ GradientSums times(float factor) const {
    return {plain * factor, product * factor};
  }
};

// The first lane of each `team` gets the team's total.
template <class Sum>
__device__ __forceinline__ Sum merge_team(Sum sum, int team) {
#pragma unroll 1
  for (int distance = team / 2; distance > 0; distance /= 2) {
    sum.merge(sum.from_lane_above(distance));
  }
  return sum;
}

// Calls `done(set, total)` once for each set, with the total of `load(set, cell)` over its cells.
// The whole block must call it.
template <class Load, class Done>
__device__ __forceinline__ void merge_sets(int sets, int cells, Load load, Done done) {
  using Sum = decltype(load(0, 0));
  int log_team = 5;
  while (log_team > 0 && (sets << log_team > blockDim.x || 1 << log_team >= 2 * cells)) --log_team;
  const int team = 1 << log_team, rank = threadIdx.x & (team - 1);
  for (int first = 0; first < sets; first += blockDim.x >> log_team) {
    const int set = first + (threadIdx.x >> log_team);
    Sum sum{};
    if (set < sets) {
#pragma unroll 4
      for (int cell = rank; cell < cells; cell += team) sum.merge(load(set, cell));
    }
    sum = merge_team(sum, team);
    if (set < sets && rank == 0) done(set, sum);
  }
}

// As `merge_sets`, for one set that the whole block shares.
template <class Load, class Done>
__device__ __forceinline__ void merge_block(int64_t cells, Load load, Done done) {
  using Sum = decltype(load(0));
  __shared__ Sum warps[kWarpSize];
  Sum sum{};
#pragma unroll 4
  for (int64_t cell = threadIdx.x; cell < cells; cell += blockDim.x) sum.merge(load(cell));
  sum = merge_team(sum, kWarpSize);
  if (threadIdx.x % kWarpSize == 0) warps[threadIdx.x / kWarpSize] = sum;
  __syncthreads();
  merge_sets(
      1, blockDim.x / kWarpSize, [&](int, int warp) { return warps[warp]; },
      [&](int, const Sum& total) { done(total); });
}

// The block size for `merge_block`.
inline int merging_threads(int64_t cells) {
  int threads = kWarpSize;
  while (threads < 1024 && threads * 2 < cells) threads *= 2;
  return threads;
}

}  // namespace hpc::channel_norm
