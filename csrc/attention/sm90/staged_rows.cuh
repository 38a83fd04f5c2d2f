// Stores a warp's 16 rows of sums through shared memory, in half the instructions of rows.cuh.
#pragma once

#include "attention/scores.cuh"
#include "attention/sm90/products.cuh"
#include "attention/sm90/roles.cuh"

namespace hpc::attention::sm90 {

// The warp owns the 16 rows from `row` on of a tile whose slabs have kRows, and must call
// `cute::tma_store_wait<0>` before it ends. The target's boxes have 16 rows.
template <class T, int kRows, int kCount>
__device__ __forceinline__ void store_staged_rows(const float (&sums)[kCount], float2 factors,
                                                  char* tile, int row, const HeadsMap& target,
                                                  MapPlace place) {
  HeldOperand<2 * kCount> rounded;
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    const float factor = half_of(i) ? factors.y : factors.x;
    rounded.words[i / 2] = pack_pair<T>(sums[i] * factor, sums[i + 1] * factor);
  }
  cute::tma_store_wait<0>();
  __syncwarp();
  rounded.template store<kRows>(tile, row);
  cutlass::arch::fence_view_async_shared();
  __syncwarp();
#pragma unroll
  for (int slab = 0; slab * kSlabColumns < 2 * kCount; ++slab) {
    target.store(tile + (slab * kRows + row) * kBoxBytes, slab * kSlabColumns,
                 {uniform(place.row), uniform(place.head), uniform(place.batch)});
  }
  cute::tma_store_arrive();
}

}  // namespace hpc::attention::sm90
