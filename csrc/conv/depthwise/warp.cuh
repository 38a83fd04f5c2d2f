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

}  // namespace hpc::conv::depthwise
