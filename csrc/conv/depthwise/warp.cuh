// Sums over threads, in a fixed order.
#pragma once

#include "device/pack.cuh"

namespace hpc::conv::depthwise {

__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    value += __shfl_xor_sync(kFullWarp, value, distance);
  }
  return value;
}

// Every warp gets the sum, lane by lane, of all warps' values.
template <int kWarps>
__device__ __forceinline__ float across_warps(float value) {
  __shared__ float values[kWarps][kWarpSize];
  __syncthreads();
  values[threadIdx.x / kWarpSize][threadIdx.x % kWarpSize] = value;
  __syncthreads();
  float total = 0;
  for (const auto& warp : values) total += warp[threadIdx.x % kWarpSize];
  return total;
}

}  // namespace hpc::conv::depthwise
