// Blocks, and the teams within them, take equal runs of the path through entries and rows' ends, so
// neither long nor empty rows unbalance them (Merrill and Garland, 2016). Sums have a fixed order.
//
// A tile's first row may have begun in earlier tiles, and its last may go on. Their sums are the
// tile's two edges, which a second kernel joins.
#include "sparse/unstructured/vector.cuh"

namespace hpc::sparse {
namespace {

constexpr int kWarps = kThreads / kWarpSize;

struct alignas(8) Slot {
  unsigned column;
  float value;
};

// Many blocks, each with a few rows in flight, hide the latency of a tile's start.
template <class T, int kPack>
__global__ void __launch_bounds__(kThreads, 4)
    multiply_tiles_kernel(const __grid_constant__ BalancedParams params, unsigned tiles) {
  constexpr int kBatch = kPack > 4 ? 4 : kPack > 1 ? 6 : 8;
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
  const Tile tile = open_tile(params, index);
  const OwnEntries<T, kThreads> own(params, tile);
  const RowEnds ends(params.pattern, tile, reinterpret_cast<int*>(slots + tile.entries));
  own.for_each([&](int i) { slots[i * kThreads + threadIdx.x] = {own.column(i), own.value(i)}; });
  __syncthreads();

  const int step = min(int(threadIdx.x & -team) * params.tile_cuts, tile.entries + tile.rows);
  const int last_step = min(step + team * params.tile_cuts, tile.entries + tile.rows);
  const int first_row = ends.before(step, 0, step);
  const int last_row = ends.before(last_step, first_row, first_row + last_step - step);
  const int last_entry = min(last_step - last_row, tile.entries);

  const char* dense = static_cast<const char*>(params.dense.data) + has_column * column * sizeof(T);
  const uint64_t row_bytes = params.dense.stride * sizeof(T);
  T* out = static_cast<T*>(params.out) + int64_t{tile.first_row} * width + column;
  float sums[kPack] = {};
  int row = first_row;
  const auto row_end = [&] { return row < last_row ? ends[row] : INT_MAX; };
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
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      if (j >= last_entry - first) continue;
      const Slot slot = slots[first + j];
      packs[j] = Pack<T, kPack>::load(reinterpret_cast<const T*>(dense + slot.column * row_bytes));
      values[j] = slot.value;
    }
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      finish_rows_up_to(first + j);
#pragma unroll
      for (int i = 0; i < kPack; ++i) sums[i] = fmaf(values[j], packs[j][i], sums[i]);
    }
  }
  finish_rows_up_to(INT_MAX - 1);
  close_tile<kThreads>(first_sums[threadIdx.x].words, sums, first_row, last_row, team, width, out,
                       params.edges + int64_t{index} * 2 * width + column, has_column);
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
  const auto [width, pack, team, dtype] = params.rows;
  const int64_t runs = ceil_div(path_steps(params.pattern), kCutSteps);
  const int64_t tiles = ceil_div(runs, params.tile_cuts);
  dispatch_rows(params.rows, [&]<class T, int kPack>() {
    const int steps = params.tile_cuts * kCutSteps, chunks = ceil_div(width, team * kPack);
    if (width == 1) {
      require(params.dense.stride == 1 && steps % kVectorThreads == 0,
              "a dense vector and even runs");
      launch<multiply_vector_kernel<T>>(context, {tiles, kVectorThreads, steps * 4}, params);
    } else {
      require(params.tile_cuts <= kOwnEntries, "a tile that was compiled");
      launch<multiply_tiles_kernel<T, kPack>>(context, {tiles * chunks, kThreads, steps * 8},
                                              params, unsigned(tiles));
    }
    const int joiners = std::min(team * kPack, kWarpSize);
    launch<join_edges_kernel<T>>(context,
                                 {ceil_div(tiles * ceil_div(width, joiners), kWarps), kThreads},
                                 params, tiles, joiners);
  });
}

}  // namespace hpc::sparse
