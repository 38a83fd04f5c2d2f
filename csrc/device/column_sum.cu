#include "device/column_sum.h"

#include <algorithm>
#include <bit>

#include "core/launch.cuh"
#include "core/rows.h"
#include "device/pack.cuh"

namespace hpc {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kLoadsInFlight = 8;

// A block is 2^log_lanes threads wide, each with kRun adjacent columns. Its other threads share out
// the rows.
template <int kRun>
__global__ void __launch_bounds__(kThreads)
    column_sum_kernel(ColumnSum first, ColumnSum second, unsigned first_blocks, int log_lanes) {
  using Run = Pack<float, kRun>;
  __shared__ Run totals[kThreads];
  const bool is_first = blockIdx.x < first_blocks;
  const ColumnSum sum = is_first ? first : second;
  const int lanes = 1 << log_lanes, groups = kThreads >> log_lanes;
  const int64_t block = blockIdx.x - (is_first ? 0 : first_blocks);
  const int64_t column = (block * lanes + (threadIdx.x & (lanes - 1))) * kRun;
  const int64_t rows = column < sum.columns ? sum.rows : 0, step = groups * sum.columns;
  int64_t row = threadIdx.x >> log_lanes;
  const float* source = sum.partials + row * sum.columns + column;
  await_prior_kernels();

  Run total{};
#pragma unroll 1
  while (row < rows) {
    Run values[kLoadsInFlight], batch{};
#pragma unroll
    for (Run& value : values) {
      value = row < rows ? Run::load(source) : Run{};
      row += groups, source += step;
    }
    for (const Run& value : values) batch = batch + value;
    total = total + batch;
  }
  for (int distance = lanes; distance < kWarpSize; distance *= 2) {
    total =
        Run::from([&](int i) { return total[i] + __shfl_xor_sync(kFullWarp, total[i], distance); });
  }
  totals[threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.x >= lanes || column >= sum.columns) return;

#pragma unroll
  for (int other = 1; other < kWarps; ++other) {
    const int thread = threadIdx.x + other * max(lanes, kWarpSize);
    if (thread < kThreads) total = total + totals[thread];
  }
  const auto write = [&]<class T>(T* out) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) out[column + i] = static_cast<T>(total[i]);
  };
  if (sum.dtype == DType::kFp32) {
    write(static_cast<float*>(sum.out));
  } else if (sum.dtype == DType::kBf16) {
    write(static_cast<bf16*>(sum.out));
  } else {
    write(static_cast<fp16*>(sum.out));
  }
}

bool is_packed(const ColumnSum& sum) {
  return (reinterpret_cast<uintptr_t>(sum.partials) | sum.columns * sizeof(float)) % 16 == 0;
}

}  // namespace

void column_sums(const Context& context, const ColumnSum& first, const ColumnSum& second) {
  dispatch_value<1, 4>(is_packed(first) && is_packed(second) ? 4 : 1, [&]<int kRun>() {
    // One batch of loads for each thread, as long as a block still reads whole sectors.
    const uint64_t batches = ceil_div(std::max(first.rows, second.rows), kLoadsInFlight);
    const unsigned lanes = std::max<uint64_t>(kThreads / std::bit_ceil(batches), 8 / kRun);
    const auto blocks_of = [&](const ColumnSum& sum) {
      return sum.out ? ceil_div(sum.columns, lanes * kRun) : 0;
    };
    launch<column_sum_kernel<kRun>>(context, {blocks_of(first) + blocks_of(second), kThreads},
                                    first, second, static_cast<unsigned>(blocks_of(first)),
                                    std::countr_zero(lanes));
  });
}

void column_sum(const Context& context, const ColumnSum& sum) { column_sums(context, sum, {}); }

}  // namespace hpc
