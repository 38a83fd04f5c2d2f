#include "core/launch.cuh"
#include "device/column_sum.cuh"
#include "device/column_sum.h"

namespace hpc {
namespace {

template <int kRun>
__global__ void __launch_bounds__(ColumnAdder<kRun>::kThreads)
    column_sum_kernel(ColumnSum first, ColumnSum second, unsigned first_blocks, int log_lanes) {
  const bool is_first = blockIdx.x < first_blocks;
  const ColumnSum sum = is_first ? first : second;
  const int lanes = 1 << log_lanes;
  const int64_t block = blockIdx.x - (is_first ? 0 : first_blocks);
  const int64_t column = (block * lanes + (threadIdx.x & (lanes - 1))) * kRun;
  const int64_t rows = column < sum.columns ? sum.rows : 0;
  await_prior_kernels();

  const auto total = ColumnAdder<kRun>::sum(sum.partials + column, rows, sum.columns, log_lanes);
  if (threadIdx.x >= lanes || column >= sum.columns) return;
  with_typed(sum.out, sum.dtype, [&]<class T>(T* out) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) out[column + i] = static_cast<T>(total[i]);
  });
}

bool is_packed(const ColumnSum& sum) {
  return (reinterpret_cast<uintptr_t>(sum.partials) | sum.columns * sizeof(float)) % 16 == 0;
}

}  // namespace

void column_sums(const Context& context, const ColumnSum& first, const ColumnSum& second) {
  dispatch_value<1, 4>(is_packed(first) && is_packed(second) ? 4 : 1, [&]<int kRun>() {
    using Adder = ColumnAdder<kRun>;
    const int log_lanes = Adder::log_lanes_for(std::max(first.rows, second.rows));
    const auto blocks_of = [&](const ColumnSum& sum) {
      return sum.out ? ceil_div(sum.columns, kRun << log_lanes) : 0;
    };
    launch<column_sum_kernel<kRun>>(context,
                                    {blocks_of(first) + blocks_of(second), Adder::kThreads}, first,
                                    second, static_cast<unsigned>(blocks_of(first)), log_lanes);
  });
}

void column_sum(const Context& context, const ColumnSum& sum) { column_sums(context, sum, {}); }

}  // namespace hpc
