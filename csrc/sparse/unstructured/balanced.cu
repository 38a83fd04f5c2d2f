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
// All that a multiprocessor of sm_86 holds.
constexpr int kMostBlocks = 6;

// Under 2^32.
__host__ __device__ unsigned path_steps(const Pattern& pattern) {
  return unsigned(pattern.rows) + pattern.entries;
}

__global__ void __launch_bounds__(kThreads) find_cuts_kernel(Pattern pattern, int* cuts) {
  const unsigned cut = blockIdx.x * kThreads + threadIdx.x, step = cut * kCutSteps;
  await_prior_kernels();
  if (cut > ceil_div(path_steps(pattern), kCutSteps)) return;
  cuts[cut] = partition_point(0, at_most(step, pattern.rows), [&](int row) {
    return unsigned(row) + index_at(pattern.starts, row + 1) < step;
  });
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

// An entry's column and value, or where among the tile's entries a row ends.
struct alignas(8) Slot {
  int index;
  float value;
};

// The entries come first, and then the rows. Each is read once, and leaves the caches to others.
template <class T>
__device__ __forceinline__ void stage(const BalancedParams& params, const Tile& tile, Slot* slots) {
  const Pattern& pattern = params.pattern;
  const int own_entry = tile.first_entry + threadIdx.x, entries_left = tile.entries - threadIdx.x;
  const int* columns = address_of(pattern.columns, own_entry);
  const T* values = static_cast<const T*>(params.values);
  const auto load_end = [&](int row) {
    return row < tile.rows ? __ldcs(address_of(pattern.starts, tile.first_row + row + 1)) : 0;
  };
  const auto for_each_own = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kMostTileCuts; ++i) {
      if (i * kThreads < entries_left) visit(i);
    }
  };
  int indices[kMostTileCuts], end = load_end(threadIdx.x);
  T own[kMostTileCuts];
  for_each_own([&](int i) { indices[i] = __ldcs(columns + i * kThreads * pattern.columns.stride); });
  if (params.order) {
    int places[kMostTileCuts];
    for_each_own([&](int i) { places[i] = __ldcs(params.order + own_entry + i * kThreads); });
    for_each_own([&](int i) { own[i] = values[at_most(places[i], pattern.entries - 1)]; });
  } else {
    for_each_own([&](int i) { own[i] = __ldcs(values + own_entry + i * kThreads); });
  }
  for_each_own([&](int i) {
    const bool is_valid = is_below(indices[i], pattern.width);
    slots[i * kThreads + threadIdx.x] = {is_valid ? indices[i] : 0, is_valid ? float(own[i]) : NAN};
  });
#pragma unroll 1
  for (int row = threadIdx.x; row < tile.rows; end = load_end(row += kThreads))
    slots[tile.entries + row].index = at_most(unsigned(end) - tile.first_entry, tile.entries);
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

// Many blocks, each with a few rows in flight, hide the latency of a tile's start.
template <class T, int kPack>
__global__ void __launch_bounds__(kThreads, kPack > 4 ? 4 : kPack > 1 ? 5 : kMostBlocks)
    multiply_tiles_kernel(const __grid_constant__ BalancedParams params, unsigned tiles) {
  constexpr int kBatch = sizeof(T) * kPack > 4 ? 4 : 8;
  using Sums = Pack<float, kPack>;
  extern __shared__ Slot slots[];
  // Of each team's first row, to which earlier teams may have to add.
  __shared__ Sums first_sums[kThreads];
  const auto [width, pack, team, dtype] = params.rows;
  // One chunk of the dense rows after another, since a chunk may fit L2.
  const unsigned chunk = width > team * kPack ? blockIdx.x / tiles : 0;
  const unsigned index = blockIdx.x - chunk * tiles;
  const int column = (chunk * team + (threadIdx.x & (team - 1))) * kPack;
  const bool has_column = column < width;
  await_prior_kernels();
  const Tile tile(params, index);
  stage<T>(params, tile, slots);
  __syncthreads();

  const Slot* ends = slots + tile.entries;
  const auto rows_before = [&](int step, int least, int most) {
    return partition_point(least, min(most, tile.rows),
                           [&](int row) { return row + ends[row].index < step; });
  };
  const int step = min(int(threadIdx.x & -team) * params.tile_cuts, tile.entries + tile.rows);
  const int last_step = min(step + team * params.tile_cuts, tile.entries + tile.rows);
  const int first_row = rows_before(step, 0, step);
  const int last_row = rows_before(last_step, first_row, first_row + last_step - step);
  const int last_entry = min(last_step - last_row, tile.entries);

  const char* dense = static_cast<const char*>(params.dense.data) + has_column * column * sizeof(T);
  const uint64_t row_bytes = params.dense.stride * sizeof(T);
  T* out = static_cast<T*>(params.out) + int64_t{tile.first_row} * width + column;
  float sums[kPack] = {};
  int row = first_row;
  const auto row_end = [&] { return row < last_row ? ends[row].index : INT_MAX; };
  int end = row_end();
  const auto finish_rows_up_to = [&](int entry) {
#pragma unroll 1
    for (; entry >= end; ++row, end = row_end()) {
      if (row == first_row) {
        store_sums(sums, first_sums[threadIdx.x].words);
      } else if (has_column) {
        store_sums(sums, out + int64_t{row} * width);
      }
#pragma unroll
      for (float& sum : sums) sum = 0.0f;
    }
  };
#pragma unroll 1
  for (int first = step - first_row; first < last_entry; first += kBatch) {
    Pack<T, kPack> packs[kBatch] = {};
    float values[kBatch] = {};
    const auto gather = [&]<bool kSkipsL1>() {
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      if (j >= last_entry - first) continue;
      const Slot slot = slots[first + j];
      const char* source = dense + unsigned(slot.index) * row_bytes;
      if constexpr (kSkipsL1 && sizeof(T) * kPack == 4) packs[j] = bits_as<Pack<T, kPack>>(__ldcg(reinterpret_cast<const int*>(source)));
      else if constexpr (kSkipsL1 && sizeof(T) * kPack == 16) packs[j] = bits_as<Pack<T, kPack>>(__ldcg(reinterpret_cast<const int4*>(source)));
      else packs[j] = Pack<T, kPack>::load(reinterpret_cast<const T*>(source));
      values[j] = slot.value;
    }
    };
    params.hint ? gather.template operator()<true>() : gather.template operator()<false>();
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      finish_rows_up_to(first + j);
#pragma unroll
      for (int i = 0; i < kPack; ++i) sums[i] = fmaf(values[j], packs[j][i], sums[i]);
    }
  }
  finish_rows_up_to(INT_MAX - 1);

  float before[kPack];
  carry_over(sums, before, last_row, team,
             reinterpret_cast<float*>(slots + params.tile_cuts * kCutSteps));
  if (!has_column) return;
  float* edges = params.edges + int64_t{index} * 2 * width + column;
  if (threadIdx.x >= kThreads - team) store_sums(sums, edges + width);
  if (first_row == last_row) return;
#pragma unroll
  for (int i = 0; i < kPack; ++i) before[i] += first_sums[threadIdx.x][i];
  if (first_row == 0) {
    store_sums(before, edges);
  } else {
    store_sums(before, out + int64_t{first_row} * width);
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
  const unsigned start = unsigned(tile.first_row) + index_at(params.pattern.starts, tile.first_row);
  const int first_tile = at_most(start / (params.tile_cuts * kCutSteps), index);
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
                                            params, unsigned(tiles));
    const int joiners = std::min(team * kPack, kWarpSize);
    launch<join_edges_kernel<T>>(context,
                                 {ceil_div(tiles * ceil_div(width, joiners), kWarps), kThreads},
                                 params, tiles, joiners);
  });
}

}  // namespace hpc::sparse
