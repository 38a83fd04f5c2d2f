// Finishes the tiles that were split along K. It adds their parts in order, so results repeat.
#pragma once

#include "core/launch.cuh"
#include "tile/output.cuh"
#include "tile/scheduler.cuh"

namespace hpc {

constexpr int kSplitSumThreads = 64;
// A thread's sums: eight columns of two rows that lie eight apart.
constexpr int kThreadSums = 16;
constexpr int kReservedSharedBytes = 1024;  // By the driver, for each block.

// `partials` holds fp32 tiles, indexed by Work::partial. A tile is laid out as the tensor cores
// hold it, which stores fastest: [16 rows][8 columns][lane][4 values].
template <class T>
__global__ void __launch_bounds__(kSplitSumThreads)
    split_sum_kernel(const float* partials, const __grid_constant__ Scheduler scheduler,
                     ProductSize size, const __grid_constant__ Epilogue epilogue) {
  const Tiling& tiling = scheduler.tiling();
  const int tile_size = tiling.tile_m * tiling.tile_n, groups = tiling.tile_n / 8;
  const int thread = blockIdx.x * kSplitSumThreads + threadIdx.x;
  const int tile = thread * kThreadSums / tile_size;
  const int fragment = thread * kThreadSums % tile_size / (16 * 8);
  const Work work = scheduler.work(scheduler.first_split_unit() + scheduler.cluster_of(tile),
                                   scheduler.seat_of(tile));
  const int row = work.row + fragment / groups * 16 + thread % 8;
  const int column = work.column + fragment % groups * 8;
  const auto place = OutputPlace::at(size, work.batch, row, column);
  await_prior_kernels();
  if (!place.is_inside()) return;

  const auto* bias = static_cast<const T*>(epilogue.bias);
  const auto* residual = static_cast<const T*>(epilogue.residual.data);
  const MatrixLayout& layout = epilogue.residual.layout;
  float addends[2][8] = {};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int64_t first = work.batch * layout.batch_stride + (row + 8 * half) * layout.stride;
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const bool inside = 8 * half < place.rows_left && j < place.columns_left;
      if (bias && inside) addends[half][j] = static_cast<float>(bias[column + j]);
      if (residual && inside) {
        addends[half][j] += epilogue.beta * static_cast<float>(residual[first + column + j]);
      }
    }
  }
  float sums[kThreadSums] = {};
  const int64_t split_stride = int64_t{tiling.split_patches} * scheduler.cluster_size() * tile_size;
#pragma unroll 4
  for (int split = 0; split < tiling.splits; ++split) {
    const auto part =
        Pack<float, kThreadSums>::load(partials + split * split_stride + thread * kThreadSums);
#pragma unroll
    for (int j = 0; j < kThreadSums; ++j) sums[j] += part[j];
  }
  Pack<T> packs[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    packs[half] = Pack<T>::from([&](int j) {
      return fmaf(epilogue.alpha, sums[j / 2 * 4 + 2 * half + j % 2], addends[half][j]);
    });
  }
  activate_and_store(epilogue, place, 8, packs[0], packs[1]);
}

// `product_shared_bytes` is what a block of the product takes of its multiprocessor.
template <class T>
void sum_splits(const Context& context, const float* partials, const Scheduler& scheduler,
                const ProductSize& size, const Epilogue& epilogue, int product_shared_bytes) {
  const Tiling& tiling = scheduler.tiling();
  if (tiling.split_patches == 0) return;
  const int tile_blocks = tiling.tile_m * tiling.tile_n / (kSplitSumThreads * kThreadSums);
  const int blocks = tiling.split_patches * scheduler.cluster_size() * tile_blocks;
  // Blocks start early wherever there is room, and would crowd onto the few multiprocessors that
  // the product leaves idle. Unused shared memory holds each to its share.
  const int share = ceil_div(blocks, tiling.clusters * scheduler.cluster_size());
  const int padding = std::max(product_shared_bytes / share - kReservedSharedBytes, 0);
  launch<split_sum_kernel<T>>(context, {blocks, kSplitSumThreads, padding}, partials, scheduler,
                              size, epilogue);
}

}  // namespace hpc
