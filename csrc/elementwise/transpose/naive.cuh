// Step 1: each element goes straight to its place.
//
// A warp's reads are neighbours, but its writes are a whole row apart. Each of them changes two or
// four bytes of a 32-byte sector, so the cache handles 8 to 16 times the transactions that it must.
#pragma once

#include "elementwise/transpose/tile.cuh"

namespace hpc::elementwise {

template <class T>
__global__ void __launch_bounds__(kTileThreads)
    transpose_naive(const __grid_constant__ TransposePlan plan, void* target, const void* source) {
  const Tile<T> tile(plan, target, source);
  await_prior_kernels();
  for_each_in_tile(tile.rows, tile.columns, [&](int row, int column) {
    tile.target[column * plan.target_stride + row] =
        tile.source[row * plan.source_row_stride + column * plan.source_column_stride];
  });
}

}  // namespace hpc::elementwise
