// A block's part in summing the rows of an fp32 matrix in a fixed order.
#pragma once

#include <algorithm>
#include <bit>

#include "core/dtype.h"
#include "core/rows.h"
#include "device/pack.cuh"

namespace hpc {

// A block is 2^log_lanes threads wide, each with kRun adjacent columns. Its other threads share out
// the rows.
template <int kRun>
struct ColumnAdder {
  using Run = Pack<float, kRun>;
  static constexpr int kWarps = 8, kThreads = kWarps * kWarpSize, kLoadsInFlight = 8;

  // One batch of loads for each thread, as long as a block still reads whole sectors.
  static int log_lanes_for(int64_t rows) {
    const uint64_t batches = ceil_div(rows, kLoadsInFlight);
    return std::countr_zero(std::max<uint64_t>(kThreads / std::bit_ceil(batches), 8 / kRun));
  }

  // For all threads. The first 2^log_lanes of them get their columns' sums.
  static __device__ __forceinline__ Run sum(const float* column, int64_t rows, int64_t row_stride,
                                            int log_lanes) {
    __shared__ Run totals[kThreads];
    const int lanes = 1 << log_lanes, groups = kThreads >> log_lanes;
    int64_t row = threadIdx.x >> log_lanes;
    const float* source = column + row * row_stride;
    Run total{};
#pragma unroll 1
    while (row < rows) {
      Run values[kLoadsInFlight], batch{};
#pragma unroll
      for (Run& value : values) {
        value = row < rows ? Run::load(source) : Run{};
        row += groups, source += groups * row_stride;
      }
      for (const Run& value : values) batch = batch + value;
      total = total + batch;
    }
    if (lanes == kThreads) return total;
    for (int distance = lanes; distance < kWarpSize; distance *= 2) {
      total = Run::from(
          [&](int i) { return total[i] + __shfl_xor_sync(kFullWarp, total[i], distance); });
    }
    totals[threadIdx.x] = total;
    __syncthreads();
    if (threadIdx.x >= lanes) return total;
#pragma unroll
    for (int other = 1; other < kWarps; ++other) {
      const int thread = threadIdx.x + other * max(lanes, kWarpSize);
      if (thread < kThreads) total = total + totals[thread];
    }
    return total;
  }
};

// Calls write(out as a pointer to its elements).
template <class Write>
__device__ __forceinline__ void with_typed(void* out, DType dtype, Write write) {
  if (dtype == DType::kFp32) return write(static_cast<float*>(out));
  if (dtype == DType::kBf16) return write(static_cast<bf16*>(out));
  write(static_cast<fp16*>(out));
}

}  // namespace hpc
