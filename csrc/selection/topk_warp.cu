// Top-k of short slices: one warp each.
#include "core/launch.cuh"
#include "device/warp_select.cuh"
#include "selection/slice.cuh"

namespace hpc {
namespace {

template <class T, int kGroups>
__global__ void __launch_bounds__(kSelectThreads, WarpSelect<kGroups>::kResidentBlocks)
    topk_warp_kernel(const __grid_constant__ TopK problem) {
  const int64_t number = row_of_warp();
  const Slice<T> slice(problem, number);
  await_prior_kernels();
  // A vote tells the compiler that the warp stays together, which it otherwise checks each round.
  if (__any_sync(kFullWarp, number >= problem.slices.count)) return;

  const int k = problem.k;
  const WarpSelect<kGroups> row(slice.input(), problem.slices.step,
                                static_cast<int>(problem.slices.width));
  const uint32_t* chosen = row.select(k, Order(problem.largest));
#pragma unroll 1
  for (int rank = threadIdx.x % kWarpSize; rank < k; rank += kWarpSize) {
    slice.write(rank, chosen[rank]);
  }
}

}  // namespace

void topk_warp(const Context& context, const TopK& problem) {
  dispatch_float(problem.dtype, [&]<class T>() {
    dispatch_groups(static_cast<int>(problem.slices.width), [&]<int kGroups>() {
      const LaunchShape shape = WarpSelect<kGroups>::launch_shape(problem.slices.count, problem.k);
      launch<topk_warp_kernel<T, kGroups>>(context, shape, problem);
    });
  });
}

}  // namespace hpc
