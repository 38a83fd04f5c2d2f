// Blocks, and the teams within them, take equal runs of the path through entries and rows' ends, so
// neither long nor empty rows unbalance them (Merrill and Garland, 2016). Sums have a fixed order.
//
// A tile's first row may have begun in earlier tiles, and its last may go on. Their sums are the
// tile's two edges, which a second kernel joins.
#include <cmath>

#include "sparse/unstructured/access.cuh"

namespace hpc::sparse {
namespace {

constexpr int kWarps = kThreads / kWarpSize;
constexpr int kBatch = 8;  // Dense rows that a team has in flight.

__host__ __device__ int64_t path_steps(const Pattern& pattern) {
  return pattern.rows + pattern.entries;
}

__global__ void __launch_bounds__(kThreads) find_cuts_kernel(Pattern pattern, int* cuts) {
  const int64_t cut = int64_t{blockIdx.x} * kThreads + threadIdx.x, step = cut * kCutSteps;
  await_prior_kernels();
  if (step >= path_steps(pattern) + kCutSteps) return;
  cuts[cut] = partition_point(
      clamped(step - pattern.entries, 0, pattern.rows), min(step, int64_t{pattern.rows}),
      [&](int row) { return row + index_at(pattern.starts, row + 1) < step; });
}

// The rows that end in a tile, and its entries.
struct Tile {
  int first_row, rows, entries;
  int64_t first_entry;

  __device__ Tile(const BalancedParams& params, int64_t index) {
    const Pattern& pattern = params.pattern;
    const int64_t cut = index * params.tile_cuts, step = cut * kCutSteps;
    const int steps = min(path_steps(pattern) - step, int64_t{params.tile_cuts} * kCutSteps);
    first_row = clamped(params.cuts[cut], 0, pattern.rows);
    rows = clamped(params.cuts[cut + ceil_div(steps, kCutSteps)], first_row, pattern.rows);
    rows = min(rows - first_row, steps);
    first_entry = clamped(step - first_row, 0, pattern.entries);
    entries = min(int64_t{steps - rows}, pattern.entries - first_entry);
  }
};

// An entry's column and value, or where among the tile's entries a row ends.
struct alignas(8) Slot {
  int index;
  float value;
};

// The entries come first, and then the rows.
template <class T>
__device__ __forceinline__ void stage(const BalancedParams& params, const Tile& tile, Slot* slots) {
  const Pattern& pattern = params.pattern;
  const T* values = static_cast<const T*>(params.values);
  int64_t indices[kMostTileCuts];
  T own[kMostTileCuts];
#pragma unroll
  for (int i = 0; i < kMostTileCuts; ++i) {
    const int slot = i * kThreads + threadIdx.x;
    const int64_t entry = tile.first_entry + slot;
    if (slot < tile.entries) {
      indices[i] = stream_index(pattern.columns, entry);
      own[i] = params.order.data
                   ? values[clamped(stream_index(params.order, entry), 0, pattern.entries - 1)]
                   : __ldcs(values + entry);
    }
  }
#pragma unroll 2
  for (int row = threadIdx.x; row < tile.rows; row += kThreads) {
    const int64_t end = stream_index(pattern.starts, tile.first_row + row + 1) - tile.first_entry;
    slots[tile.entries + row].index = clamped(end, 0, tile.entries);
  }
#pragma unroll
  for (int i = 0; i < kMostTileCuts; ++i) {
    const int slot = i * kThreads + threadIdx.x;
    if (slot < tile.entries)
      slots[slot] = is_below(indices[i], pattern.width) ? Slot{int(indices[i]), float(own[i])}
                                                        : Slot{0, NAN};
  }
}

template <class T, int kPack>
__device__ __forceinline__ void store_sums(const float (&sums)[kPack], T* target) {
  Pack<T, kPack>::from([&](int i) { return sums[i]; }).store(target);
}

// Adds to each team's sums those of the teams before it that stopped in the same row. Returns the
// previous team's result in `before`.
template <int kPack>
__device__ __forceinline__ void carry_over(float (&sums)[kPack], float (&before)[kPack], int row,
                                           int team, float* warp_sums) {
  __shared__ int warp_rows[kWarps];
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

template <class T, int kPack>
__global__ void __launch_bounds__(kThreads)
    multiply_tiles_kernel(const __grid_constant__ BalancedParams params, unsigned chunks) {
  extern __shared__ Slot slots[];
  const auto [width, pack, team, dtype] = params.rows;
  const unsigned index = blockIdx.x / chunks;
  const int column = (blockIdx.x % chunks * team + (threadIdx.x & (team - 1))) * kPack;
  const bool has_column = column < width;
  await_prior_kernels();
  const Tile tile(params, index);
  stage<T>(params, tile, slots);
  __syncthreads();

  const Slot* ends = slots + tile.entries;
  const int step = min(int(threadIdx.x & -team) * params.tile_cuts, tile.entries + tile.rows);
  const int last_step = min(step + team * params.tile_cuts, tile.entries + tile.rows);
  const int first_row = partition_point(max(step - tile.entries, 0), min(step, tile.rows),
                                        [&](int row) { return row + ends[row].index < step; });
  const auto end_of = [&](int row) { return row < tile.rows ? ends[row].index : tile.entries; };
  // An entry is the team's if it precedes `last_step`, which depends on the rows that end first.
  const int last_row = partition_point(first_row, min(first_row + last_step - step, tile.rows),
                                       [&](int row) { return row + ends[row].index < last_step; });
  const int last_entry = min(last_step - last_row, tile.entries);

  const T* dense = params.dense.row<T>(0) + (has_column ? column : 0);
  T* out = static_cast<T*>(params.out) + int64_t{tile.first_row} * width + column;
  float sums[kPack] = {}, first_sums[kPack];
  int row = first_row, end = end_of(row);
  const auto finish_rows_up_to = [&](int entry) {
#pragma unroll 1
    for (; entry >= end && row < last_row; end = end_of(++row)) {
      if (row != first_row && has_column) store_sums(sums, out + int64_t{row} * width);
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        if (row == first_row) first_sums[i] = sums[i];
        sums[i] = 0.0f;
      }
    }
  };
#pragma unroll 1
  for (int first = step - first_row; first < last_entry; first += kBatch) {
    Pack<T, kPack> packs[kBatch];
    float values[kBatch];
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      if (first + j >= last_entry) continue;
      const Slot slot = slots[first + j];
      packs[j] = Pack<T, kPack>::load(dense + slot.index * params.dense.stride);
      values[j] = slot.value;
    }
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      if (first + j >= last_entry) continue;
      finish_rows_up_to(first + j);
#pragma unroll
      for (int i = 0; i < kPack; ++i) sums[i] = fmaf(values[j], packs[j][i], sums[i]);
    }
  }
  finish_rows_up_to(INT_MAX);

  float before[kPack];
  carry_over(sums, before, last_row, team,
             reinterpret_cast<float*>(slots + params.tile_cuts * kCutSteps));
  if (!has_column) return;
  float* edges = params.edges + int64_t{index} * 2 * width + column;
  if (threadIdx.x >= kThreads - team) store_sums(sums, edges + width);
  if (first_row == last_row) return;
#pragma unroll
  for (int i = 0; i < kPack; ++i) first_sums[i] += before[i];
  if (first_row == 0) {
    store_sums(first_sums, edges);
  } else {
    store_sums(first_sums, out + int64_t{first_row} * width);
  }
}

// A warp for each tile and run of up to 32 columns. Narrow rows leave it lanes to share the tiles.
template <class T>
__global__ void __launch_bounds__(kThreads)
    join_edges_kernel(const __grid_constant__ BalancedParams params, int64_t tiles, int team) {
  const int width = params.rows.width, chunks = ceil_div(width, team);
  const int64_t warp = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpSize;
  const int64_t index = warp / chunks;
  const int lane = threadIdx.x % kWarpSize, column = warp % chunks * team + lane % team;
  await_prior_kernels();
  if (index >= tiles) return;
  const Tile tile(params, index);
  if (tile.rows == 0) return;
  const float* edges = params.edges + min(column, width - 1);
  const int64_t start = tile.first_row + index_at(params.pattern.starts, tile.first_row);
  const int64_t first_tile = clamped(start / (params.tile_cuts * kCutSteps), 0, index);
  float sum = lane < team ? edges[2 * index * width] : 0.0f;
#pragma unroll 8
  for (int64_t other = first_tile + lane / team; other < index; other += kWarpSize / team)
    sum += edges[(2 * other + 1) * width];
  for (int distance = team; distance < kWarpSize; distance *= 2)
    sum += __shfl_xor_sync(kFullWarp, sum, distance);
  if (lane < team && column < width)
    static_cast<T*>(params.out)[int64_t{tile.first_row} * width + column] = T(sum);
}

}  // namespace

void multiply_balanced(const Context& context, const BalancedParams& params) {
  static_assert(kCutSteps == kThreads);
  require(params.tile_cuts <= kMostTileCuts, "a tile that was compiled");
  const auto [width, pack, team, dtype] = params.rows;
  const int64_t runs = ceil_div(path_steps(params.pattern), kCutSteps);
  const int64_t tiles = ceil_div(runs, params.tile_cuts);
  if (params.finds_cuts) {
    launch<find_cuts_kernel>(context, {ceil_div(runs + 1, kThreads), kThreads}, params.pattern,
                             params.cuts);
  }
  dispatch_rows(params.rows, [&]<class T, int kPack>() {
    const unsigned chunks = ceil_div(width, team * kPack);
    const int shared_bytes =
        params.tile_cuts * kCutSteps * sizeof(Slot) + kWarps * team * kPack * sizeof(float);
    launch<multiply_tiles_kernel<T, kPack>>(context, {tiles * chunks, kThreads, shared_bytes},
                                            params, chunks);
    const int joiners = std::min(team * kPack, kWarpSize);
    launch<join_edges_kernel<T>>(context,
                                 {ceil_div(tiles * ceil_div(width, joiners), kWarps), kThreads},
                                 params, tiles, joiners);
  });
}

}  // namespace hpc::sparse
