// Step 3: four spare bytes end each row of the shared tile.
//
// Every row now starts one bank after the last, so a column covers all 32 banks and a warp reads it
// in one turn. What remains is that each instruction moves a single element. That also lets this
// kernel take any strides, so it serves the calls that the faster ones cannot.
#pragma once

#include "elementwise/transpose/shared.cuh"

namespace hpc::elementwise {

template <class T>
__global__ void __launch_bounds__(kTileThreads)
    transpose_padded(const __grid_constant__ TransposePlan plan, void* target, const void* source) {
  __shared__ T staged[kTile][kTile + 4 / sizeof(T)];
  transpose_through(staged, plan, Tile<T>(plan, target, source));
}

}  // namespace hpc::elementwise
