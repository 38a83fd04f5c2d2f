#include "device/column_sum.h"

#include <algorithm>

#include "core/launch.cuh"
#include "core/rows.h"
#include "device/pack.cuh"

namespace hpc {
namespace {

constexpr int kMaxWarps = 32;
constexpr int kLoadsInFlight = 16;

// A block takes 32 columns, one for each lane, and its warps share out the rows.
__global__ void __launch_bounds__(kMaxWarps* kWarpSize)
    column_sum_kernel(ColumnSum first, ColumnSum second, unsigned first_blocks) {
  __shared__ float warp_totals[kMaxWarps][kWarpSize];
  const bool is_first = blockIdx.x < first_blocks;
  const ColumnSum sum = is_first ? first : second;
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const int warps = blockDim.x / kWarpSize;
  const int64_t column = int64_t{blockIdx.x - (is_first ? 0 : first_blocks)} * kWarpSize + lane;
  await_prior_kernels();

  float total = 0;
  if (column < sum.columns) {
    for (int64_t start = warp; start < sum.rows; start += kLoadsInFlight * warps) {
      float values[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const int64_t row = start + i * warps;
        values[i] = row < sum.rows ? sum.partials[row * sum.columns + column] : 0.0f;
      }
      float batch = 0;
      for (const float value : values) batch += value;
      total += batch;
    }
  }
  warp_totals[warp][lane] = total;
  __syncthreads();
  if (warp != 0 || column >= sum.columns) return;

  for (int other = 1; other < warps; ++other) total += warp_totals[other][lane];
  if (sum.dtype == DType::kFp32) {
    static_cast<float*>(sum.out)[column] = total;
  } else if (sum.dtype == DType::kBf16) {
    static_cast<bf16*>(sum.out)[column] = static_cast<bf16>(total);
  } else {
    static_cast<fp16*>(sum.out)[column] = static_cast<fp16>(total);
  }
}

int64_t blocks_of(const ColumnSum& sum) { return sum.out ? ceil_div(sum.columns, kWarpSize) : 0; }

}  // namespace

void column_sums(const Context& context, const ColumnSum& first, const ColumnSum& second) {
  const int64_t batches = ceil_div(std::max(first.rows, second.rows), kLoadsInFlight);
  const int warps = static_cast<int>(std::clamp<int64_t>(batches, 1, kMaxWarps));
  launch<column_sum_kernel>(context, {blocks_of(first) + blocks_of(second), warps * kWarpSize},
                            first, second, static_cast<unsigned>(blocks_of(first)));
}

void column_sum(const Context& context, const ColumnSum& sum) { column_sums(context, sum, {}); }

}  // namespace hpc
