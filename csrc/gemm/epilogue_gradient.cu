#include "core/launch.cuh"
#include "device/activation.cuh"
#include "device/column_sum.h"
#include "device/pack.cuh"
#include "gemm/epilogue_gradient.h"

namespace hpc {
namespace {

// A block walks a chunk of rows, kLanes packs wide. hpc_ops/gemm/epilogue_gradient.py knows these.
constexpr int kLanes = 16, kBlockRows = 16, kResidentBlocks = 3;

template <class T, int kSize, Activation kKind>
__device__ __forceinline__ void walk_rows(const EpilogueGradientParams& params, int64_t row,
                                          int64_t end, int64_t column, float (&sums)[kSize]) {
  using Values = Pack<T, kSize>;
  constexpr bool kActivated = kKind != Activation::kNone;
  constexpr int kRowsInFlight = kActivated ? 4 : 8;
  for (; row < end; row += kBlockRows * kRowsInFlight) {
    Values grads[kRowsInFlight], saved[kRowsInFlight];
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      const int64_t at = min(row + i * kBlockRows, end - 1);
      grads[i] = Values::load(params.grad.row<T>(at) + column);
      if constexpr (kActivated) saved[i] = Values::load(params.saved.row<T>(at) + column);
    }
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      const int64_t at = row + i * kBlockRows;
      if constexpr (kActivated) {
        grads[i] = Values::from(
            [&](int j) { return activation_gradient<kKind, T>(saved[i][j], grads[i][j]); });
        if (at < end) grads[i].store(static_cast<T*>(params.through) + at * params.width + column);
      }
#pragma unroll
      for (int j = 0; j < kSize; ++j) {
        if (at < end) sums[j] += grads[i][j];
      }
    }
  }
}

template <class T, int kSize>
__global__ void __launch_bounds__(kLanes* kBlockRows, kResidentBlocks)
    epilogue_gradient_kernel(const __grid_constant__ EpilogueGradientParams params, int strips) {
  constexpr int kColumns = kLanes * kSize;
  __shared__ Pack<float, kSize> row_sums[kBlockRows][kLanes];
  const int lane = threadIdx.x % kLanes, block_row = threadIdx.x / kLanes;
  const int64_t chunk = blockIdx.x / strips, first_column = int64_t{blockIdx.x % strips} * kColumns;
  const int64_t begin = chunk * params.chunk_rows,
                end = min(begin + params.chunk_rows, params.rows);
  await_prior_kernels();

  Pack<float, kSize> sums = {};
  if (const int64_t column = first_column + lane * kSize; column < params.width) {
    with_activation(params.activation, [&]<Activation kKind>() {
      walk_rows<T, kSize, kKind>(params, begin + block_row, end, column, sums.words);
    });
  }
  if (!params.sums) return;
  row_sums[block_row][lane] = sums;
  __syncthreads();
  const int64_t column = first_column + threadIdx.x;
  if (threadIdx.x >= kColumns || column >= params.width) return;
  float total = 0;
#pragma unroll
  for (const auto& row : row_sums) total += row[threadIdx.x / kSize].words[threadIdx.x % kSize];
  if (params.partials) {
    params.partials[chunk * params.width + column] = total;
  } else {
    static_cast<T*>(params.sums)[column] = static_cast<T>(total);
  }
}

}  // namespace

void epilogue_gradient(const Context& context, const EpilogueGradientParams& params) {
  const int64_t chunks = ceil_div(params.rows, params.chunk_rows);
  dispatch_float(params.dtype, [&]<class T>() {
    dispatch_value<1, kPackSize<T>>(params.packed ? kPackSize<T> : 1, [&]<int kSize>() {
      const int64_t strips = ceil_div(params.width, kLanes * kSize);
      launch<epilogue_gradient_kernel<T, kSize>>(context, {strips * chunks, kLanes * kBlockRows},
                                                 params, static_cast<int>(strips));
    });
  });
  if (params.partials) {
    column_sum(context, {params.partials, chunks * params.fold, params.width / params.fold,
                         params.sums, params.dtype});
  }
}

}  // namespace hpc
