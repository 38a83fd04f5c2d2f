// The part of the matrices that a block transposes.
#pragma once

#include "core/launch.cuh"
#include "device/walk.cuh"
#include "elementwise/transpose.h"

namespace hpc::elementwise {

// The element-by-element kernels: 64 x 64 elements for 8 warps.
constexpr int kTile = 64;
constexpr int kTileThreads = 256;

template <class T>
struct Tile {
  const T* source;
  T* target;
  int batches;  // At the borders, these three are less than the plan's.
  int rows;
  int columns;
  bool is_top;
  bool is_bottom;

  __device__ __forceinline__ Tile(const TransposePlan& plan, void* targets, const void* sources) {
    const unsigned down = plan.tiles_down, across = plan.tiles_across;
    const unsigned inner = plan.across_first ? across : down;
    const unsigned outer = plan.across_first ? down : across;
    const unsigned fast = blockIdx.x % inner, slow = blockIdx.x / inner % outer;
    const unsigned tile_row = plan.across_first ? slow : fast;
    const unsigned tile_column = plan.across_first ? fast : slow;
    const int64_t row = int64_t{tile_row} * plan.tile_rows;
    const int64_t column = int64_t{tile_column} * plan.tile_columns;
    const int64_t batch = int64_t{blockIdx.x / inner / outer} * plan.tile_batches;
    source = at_offset<T>(sources, offset_of(plan.source_batches, batch)) +
             row * plan.source_row_stride + column * plan.source_column_stride;
    target = at_offset<T>(targets, offset_of(plan.target_batches, batch)) +
             column * plan.target_stride + row;
    batches = min(plan.batches - batch, int64_t{plan.tile_batches});
    rows = min(plan.rows - row, int64_t{plan.tile_rows});
    columns = min(plan.columns - column, int64_t{plan.tile_columns});
    is_top = tile_row == 0;
    is_bottom = tile_row == down - 1;
  }
};

// Calls body(slow, fast) for this thread's share of a tile; `fast` counts along a warp's lanes.
template <class Body>
__device__ __forceinline__ void for_each_in_tile(int slow_end, int fast_end, Body&& body) {
  const int fast = threadIdx.x % kTile;
#pragma unroll
  for (int start = 0; start < kTile; start += kTileThreads / kTile) {
    const int slow = start + threadIdx.x / kTile;
    if (slow < slow_end && fast < fast_end) body(slow, fast);
  }
}

}  // namespace hpc::elementwise
