// Finishes the tiles that were split along K. It adds their parts in order, so results repeat.
#pragma once

#include "core/launch.cuh"
#include "tile/output.cuh"
#include "tile/scheduler.cuh"

namespace hpc {

constexpr int kSplitSumThreads = 128;

// `partials` holds row-major fp32 tiles, indexed by Work::partial.
template <class T>
__global__ void __launch_bounds__(kSplitSumThreads)
    split_sum_kernel(const float* partials, const __grid_constant__ Scheduler scheduler,
                     ProductSize size, const __grid_constant__ Epilogue epilogue) {
  constexpr int kWidth = kPackSize<T>;
  const Tiling& tiling = scheduler.tiling();
  const int tile_size = tiling.tile_m * tiling.tile_n;
  const int element = (blockIdx.x * kSplitSumThreads + threadIdx.x) * kWidth;
  const int tile = element / tile_size, in_tile = element % tile_size;
  const Work work = scheduler.work(scheduler.first_split_unit() + scheduler.cluster_of(tile),
                                   scheduler.seat_of(tile));
  const int row = work.row + in_tile / tiling.tile_n,
            column = work.column + in_tile % tiling.tile_n;
  const auto place = OutputPlace::at(size, work.batch, row, column);
  await_prior_kernels();
  if (place.rows_left <= 0 || place.columns_left <= 0) return;

  float sums[kWidth] = {};
  const int64_t split_stride = int64_t{tiling.split_patches} * scheduler.cluster_size() * tile_size;
#pragma unroll 4
  for (int split = 0; split < tiling.splits; ++split) {
    const auto part = Pack<float, kWidth>::load(partials + split * split_stride + element);
#pragma unroll
    for (int j = 0; j < kWidth; ++j) sums[j] += part[j];
  }
  const auto* bias = static_cast<const T*>(epilogue.bias);
  const auto* residual = static_cast<const T*>(epilogue.residual.data);
  const MatrixLayout& layout = epilogue.residual.layout;
  const int64_t residual_row = work.batch * layout.batch_stride + row * layout.stride;
  Pack<T> packs[] = {Pack<T>::from([&](int j) {
    float sum = epilogue.alpha * sums[j];
    if (j < place.columns_left) {
      if (residual) sum += epilogue.beta * static_cast<float>(residual[residual_row + column + j]);
      if (bias) sum += static_cast<float>(bias[column + j]);
    }
    return sum;
  })};
  activate_and_store<1>(epilogue, size.n, place, packs);
}

template <class T>
void sum_splits(const Context& context, const float* partials, const Scheduler& scheduler,
                const ProductSize& size, const Epilogue& epilogue) {
  const Tiling& tiling = scheduler.tiling();
  const int tile_blocks = tiling.tile_m * tiling.tile_n / (kSplitSumThreads * kPackSize<T>);
  const int blocks = tiling.split_patches * scheduler.cluster_size() * tile_blocks;
  launch<split_sum_kernel<T>>(context, {blocks, kSplitSumThreads}, partials, scheduler, size,
                              epilogue);
}

}  // namespace hpc
