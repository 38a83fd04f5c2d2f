// A thread for each element. The lanes of a warp take different rows, so each of a warp's loads
// from `a` touches 32 cache lines.
#pragma once

#include "gemm/ladder/sum.cuh"

namespace hpc::ladder {

template <class T>
struct Naive {
  static constexpr int kRows = 32, kColumns = 8, kThreads = kRows * kColumns;
  struct Shared {};

  static __device__ void run(const Share<T>& share, Shared&) {
    const int row = threadIdx.x % kRows, column = threadIdx.x / kRows;
    if (share.has(row, column)) share.write(row, column, dot(share, row, column));
  }
};

}  // namespace hpc::ladder
