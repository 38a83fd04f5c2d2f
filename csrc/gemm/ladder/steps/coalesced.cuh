// The lanes of a warp read neighbouring addresses, which makes one request of 32 loads.
#pragma once

#include "device/row_reducer.cuh"
#include "gemm/ladder/sum.cuh"

namespace hpc::ladder {

template <class T>
struct Coalesced {
  static constexpr int kRows = 8, kColumns = kWarpSize, kThreads = kRows * kColumns;
  struct Shared {};

  static __device__ void run(const Share<T>& share, Shared&) {
    const int row = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
    if (!share.b.is_k_major()) {
      if (share.has(row, lane)) share.write(row, lane, dot(share, row, lane));
      return;
    }
    // Here the neighbours lie along K, so the lanes share each sum.
    for (int column = 0; column < kColumns && share.has(row, column); ++column) {
      const Sums<1> sum = merge_lanes(Sums<1>{dot(share, row, column, lane, kWarpSize)});
      if (lane == 0) share.write(row, column, sum.values[0]);
    }
  }
};

}  // namespace hpc::ladder
