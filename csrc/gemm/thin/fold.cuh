// The sum over the warps of a block that took turns along K, each with a tile of its own.
#pragma once

#include "tile/sm90/cluster_sum.cuh"

namespace hpc::thin {

// Adds the other tiles to the first, in order.
__device__ __forceinline__ void fold(float4* tiles, int count, int quads) {
  constexpr int kAtOnce = 4;
  if (count == 1) return;
  __syncthreads();
#pragma unroll 1
  for (int quad = threadIdx.x; quad < quads; quad += blockDim.x) {
    float4 sum = {};
#pragma unroll 1
    for (int first = 0; first < count; first += kAtOnce) {
      float4 terms[kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i < count) terms[i] = tiles[(first + i) * quads + quad];
      }
      terms[0] += terms[1], terms[2] += terms[3], terms[0] += terms[2], sum += terms[0];
    }
    tiles[quad] = sum;
  }
}

}  // namespace hpc::thin
