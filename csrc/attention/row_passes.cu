#include <cutlass/fast_math.h>

#include "attention/delta.cuh"
#include "attention/row_passes.h"
#include "attention/rows.cuh"
#include "core/launch.cuh"

namespace hpc::attention {
namespace {

constexpr int kThreads = 256;
constexpr int kRowLanes = 4, kBlockRows = kThreads / kRowLanes;

struct RowPlace {
  int batch, head, row;
  int64_t index;  // As in `lse`.
  bool exists;
};

// Gives each four lanes a row.
class RowGrid {
 public:
  explicit RowGrid(const BackwardCall& call) {
    const AttentionSize& size = call.forward.size;
    queries_ = size.queries, heads_ = size.heads;
    rows_ = int64_t{call.forward.offsets.queries ? 1 : size.batch} * size.heads * size.queries;
  }

  LaunchShape shape() const { return {ceil_div(rows_, kBlockRows), kThreads}; }

  __device__ __forceinline__ RowPlace place() const {
    const int64_t index = int64_t{blockIdx.x} * kBlockRows + threadIdx.x / kRowLanes;
    uint64_t row;
    int head;
    const int batch = heads_.divmod(head, queries_.divmod(row, index));
    return {batch, head, int(row), index, index < rows_};
  }

 private:
  cutlass::FastDivmodU64 queries_;
  cutlass::FastDivmod heads_;
  int64_t rows_;
};

template <class T>
__global__ void __launch_bounds__(kThreads)
    open_rows_kernel(const __grid_constant__ BackwardCall call, RowGrid grid, QuerySums sums) {
  const auto [batch, head, row, index, exists] = grid.place();
  const int own = threadIdx.x % kRowLanes;
  await_prior_kernels();
  float delta[1];
  find_deltas<T, 4>(delta, DeltaTensors::of(call), {batch, head, row, exists, index},
                    call.forward.size.value_depth);
  if (!exists) return;
  for (int column = 4 * own; sums.data && column < sums.width; column += 4 * kRowLanes) {
    Pack<float>{}.store(sums.data + index * sums.width + column);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    close_query_sums_kernel(const __grid_constant__ BackwardCall call, RowGrid grid,
                            QuerySums sums) {
  constexpr int kMostSpans = 4;
  const auto [batch, head, row, index, exists] = grid.place();
  const float* own = sums.data + index * sums.width + threadIdx.x % kRowLanes * 8;
  const int depth = exists ? call.forward.size.depth : 0;
  await_prior_kernels();
  float values[16 * kMostSpans] = {};
#pragma unroll
  for (int i = 0; i < 2 * kMostSpans; ++i) {
    if (i / 2 * 32 >= depth) continue;
    const auto pack = Pack<float>::load(own + i / 2 * 32 + i % 2 * 4);
#pragma unroll
    for (int j = 0; j < 4; ++j) values[8 * i + j / 2 * 4 + j % 2] = pack[j];
  }
  store_row<0>(values, call.forward.scoring.scale, call.q_grad.row<T>(batch, head, row), depth);
}

}  // namespace

void open_rows(const Context& context, const BackwardCall& call, QuerySums sums) {
  const RowGrid grid(call);
  dispatch_float(call.forward.dtype, [&]<class T>() {
    launch<open_rows_kernel<T>>(context, grid.shape(), call, grid, sums);
  });
}

void close_query_sums(const Context& context, const BackwardCall& call, QuerySums sums) {
  const RowGrid grid(call);
  require(sums.width <= 128, "sums of up to 128 columns");
  dispatch_half(call.forward.dtype, [&]<class T>() {
    launch<close_query_sums_kernel<T>>(context, grid.shape(), call, grid, sums);
  });
}

}  // namespace hpc::attention
