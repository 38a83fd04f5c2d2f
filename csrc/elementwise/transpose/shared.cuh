// Step 2: the tile turns in shared memory, so that reads and writes of global memory both coalesce.
//
// The strided access has only moved, though. Shared memory has 32 banks of four bytes, and a row of
// the tile is a multiple of that, so a whole column lies in one bank: a warp reads it in 32 turns.
#pragma once

#include "elementwise/transpose/tile.cuh"

namespace hpc::elementwise {

template <class T, int kPitch>
__device__ __forceinline__ void transpose_through(T (&staged)[kTile][kPitch],
                                                  const TransposePlan& plan, const Tile<T>& tile) {
  await_prior_kernels();
  for_each_in_tile(tile.rows, tile.columns, [&](int row, int column) {
    staged[row][column] =
        tile.source[row * plan.source_row_stride + column * plan.source_column_stride];
  });
  __syncthreads();
  for_each_in_tile(tile.columns, tile.rows, [&](int column, int row) {
    tile.target[column * plan.target_stride + row] = staged[row][column];
  });
}

template <class T>
__global__ void __launch_bounds__(kTileThreads)
    transpose_shared(const __grid_constant__ TransposePlan plan, void* target, const void* source) {
  __shared__ T staged[kTile][kTile];
  transpose_through(staged, plan, Tile<T>(plan, target, source));
}

}  // namespace hpc::elementwise
