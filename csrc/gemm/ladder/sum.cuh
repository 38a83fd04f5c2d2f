// Sums whose error does not grow with their length.
#pragma once

#include "gemm/ladder/share.cuh"

namespace hpc::ladder {

constexpr int kSettledRun = 16;

// Terms go to `recent`, and every kSettledRun or so move on to `settled`. What that addition rounds
// off stays in `recent`. A 16-bit result would not show the difference, and is spared the work.
template <class T>
__device__ __forceinline__ void settle(float& settled, float& recent) {
  if constexpr (sizeof(T) == 4) {
    const float sum = settled + recent;
    recent -= sum - settled;
    settled = sum;
  }
}

// One element of the product, straight from global memory; or every `step`th term of it.
template <class T>
__device__ __forceinline__ float dot(const Share<T>& share, int row, int column, int first = 0,
                                     int step = 1) {
  constexpr int kRun = 16;
  float settled = 0, recent = 0;
  int k = first;
  for (; k < share.depth() - (kRun - 1) * step; settle<T>(settled, recent)) {
#pragma unroll
    for (int i = 0; i < kRun; ++i, k += step) recent += share.a(row, k) * share.b(column, k);
  }
#pragma unroll 1
  for (; k < share.depth(); k += step) recent += share.a(row, k) * share.b(column, k);
  return settled + recent;
}

}  // namespace hpc::ladder
