// A block's run of the path through entries and rows' ends, and what its teams owe each other.
#pragma once

#include <cmath>

#include "sparse/unstructured/access.cuh"

namespace hpc::sparse {

// The entries that a thread fetches at once.
constexpr int kOwnEntries = 8;

// Under 2^32.
__host__ __device__ inline unsigned path_steps(const Pattern& pattern) {
  return unsigned(pattern.rows) + pattern.entries;
}

// The rows that end in a tile, and its entries.
struct Tile {
  int first_row, rows, first_entry, entries;

  __device__ Tile(const BalancedParams& params, unsigned index) {
    const Pattern& pattern = params.pattern;
    const unsigned cut = index * params.tile_cuts, step = cut * kCutSteps;
    const unsigned steps = at_most(path_steps(pattern) - step, params.tile_cuts * kCutSteps);
    first_row = at_most(params.cuts[cut], pattern.rows);
    rows = at_most(params.cuts[cut + ceil_div(steps, kCutSteps)], pattern.rows) - first_row;
    rows = at_most(at_most(rows, steps), pattern.rows - first_row);
    first_entry = at_most(step - first_row, pattern.entries);
    entries = at_most(steps - rows, pattern.entries - first_entry);
  }
};

// For the whole block. If the cuts are not known, it finds its own two and leaves them for the next
// kernel. Its neighbours find the same ones.
__device__ __forceinline__ Tile open_tile(const BalancedParams& params, unsigned index) {
  const Pattern& pattern = params.pattern;
  if (params.finds_cuts) {
    if (const unsigned warp = threadIdx.x / kWarpSize; warp < 2) {
      const unsigned runs = ceil_div(path_steps(pattern), kCutSteps);
      const unsigned cut = at_most((index + warp) * params.tile_cuts, runs);
      params.cuts[cut] = warp_partition_point(pattern.rows, [&](unsigned row) {
        return row + index_at(pattern.starts, row + 1) < cut * kCutSteps;
      });
    }
    __syncthreads();
  }
  return {params, index};
}

// The entries that a thread fetches: one of each kThreads. They are read once, and leave the caches
// to the dense rows.
template <class T, int kThreads>
class OwnEntries {
 public:
  __device__ __forceinline__ OwnEntries(const BalancedParams& params, const Tile& tile,
                                        int skipped = 0)
      : left_(tile.entries - skipped - threadIdx.x), width_(params.pattern.width) {
    const Pattern& pattern = params.pattern;
    const int first = tile.first_entry + skipped + threadIdx.x;
    const int* columns = address_of(pattern.columns, first);
    if (pattern.columns.stride == 1) {
      for_each([&](int i) { columns_[i] = __ldcs(columns + i * kThreads); });
    } else {
      for_each([&](int i) { columns_[i] = __ldcs(columns + 2 * i * kThreads); });
    }
    const T* values = static_cast<const T*>(params.values);
    if (params.order) {
      int places[kOwnEntries] = {};
      for_each([&](int i) { places[i] = __ldcs(params.order + first + i * kThreads); });
      for_each([&](int i) { values_[i] = values[at_most(places[i], pattern.entries - 1)]; });
    } else {
      for_each([&](int i) { values_[i] = __ldcs(values + first + i * kThreads); });
    }
  }

  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kOwnEntries; ++i) {
      if (i * kThreads < left_) visit(i);
    }
  }

  __device__ __forceinline__ unsigned column(int i) const {
    return at_most(columns_[i], width_ - 1);
  }
  __device__ __forceinline__ float value(int i) const {
    return is_below(columns_[i], width_) ? float(values_[i]) : NAN;
  }

 private:
  const int left_, width_;
  int columns_[kOwnEntries] = {};
  T values_[kOwnEntries] = {};
};

// Where among the tile's entries its rows end.
class RowEnds {
 public:
  // For the whole block, which must then meet.
  __device__ __forceinline__ RowEnds(const Pattern& pattern, const Tile& tile, int* shared)
      : ends_(shared), rows_(tile.rows) {
#pragma unroll 1
    for (int row = threadIdx.x; row < tile.rows; row += blockDim.x) {
      const unsigned end = __ldcs(address_of(pattern.starts, tile.first_row + row + 1));
      shared[row] = at_most(end - tile.first_entry, tile.entries);
    }
  }

  __device__ __forceinline__ int operator[](int row) const { return ends_[row]; }

  // The number of them before a step of the tile, if that lies from `least` to `most`.
  __device__ __forceinline__ int before(int step, int least, int most) const {
    return partition_point(least, min(most, rows_),
                           [&](int row) { return row + ends_[row] < step; });
  }

 private:
  const int* ends_;
  const int rows_;
};

template <class T, int kPack>
__device__ __forceinline__ void store_sums(const float (&sums)[kPack], T* target) {
  Pack<T, kPack>::from([&](int i) { return sums[i]; }).store(target);
}

// Adds to each team's sums those of the teams before it that stopped in the same row. Returns the
// previous team's result in `before`.
template <int kThreads, int kPack>
__device__ __forceinline__ void carry_over(float (&sums)[kPack], float (&before)[kPack], int row,
                                           int team) {
  __shared__ float warp_sums[kThreads * kPack];
  __shared__ int warp_rows[kThreads / kWarpSize];
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const auto warp_sum = [&](int index, int i) -> float& {
    return warp_sums[(index * kPack + i) * team + (lane & (team - 1))];
  };
#pragma unroll 1
  for (int distance = team; distance < kWarpSize; distance *= 2) {
    const bool joins = __shfl_up_sync(kFullWarp, row, distance) == row && lane >= distance;
#pragma unroll
    for (float& sum : sums) {
      const float other = __shfl_up_sync(kFullWarp, sum, distance);
      if (joins) sum += other;
    }
  }
  if (lane >= kWarpSize - team) {
    warp_rows[warp] = row;
#pragma unroll
    for (int i = 0; i < kPack; ++i) warp_sum(warp, i) = sums[i];
  }
  __syncthreads();
  const int open_row = warp ? warp_rows[warp - 1] : -1;
  float earlier[kPack] = {};
#pragma unroll 1
  for (int index = warp - 1; index >= 0 && warp_rows[index] == open_row; --index) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) earlier[i] += warp_sum(index, i);
  }
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    if (row == open_row) sums[i] += earlier[i];
    const float other = __shfl_up_sync(kFullWarp, sums[i], team);
    before[i] = lane >= team ? other : earlier[i];
  }
}

// For the whole block. A team has ended the rows from `first_row` up to `last_row`, of which it has
// `sums`. It has stored them at `out` but for the first, since earlier teams may add to that.
template <int kThreads, class T, int kPack>
__device__ __forceinline__ void close_tile(const float* first_sums, float (&sums)[kPack],
                                           int first_row, int last_row, int team, int width, T* out,
                                           float* edges, bool has_column) {
  float before[kPack];
  carry_over<kThreads>(sums, before, last_row, team);
  if (!has_column) return;
  if (threadIdx.x >= kThreads - team) store_sums(sums, edges + width);
  if (first_row == last_row) return;
#pragma unroll
  for (int i = 0; i < kPack; ++i) before[i] += first_sums[i];
  if (first_row == 0) {
    store_sums(before, edges);
  } else {
    store_sums(before, out + int64_t{first_row} * width);
  }
}

}  // namespace hpc::sparse
