// Top-k of short slices: one warp each.
#include "core/launch.cuh"
#include "device/warp_select.cuh"
#include "selection/slice.cuh"

namespace hpc {
namespace {

template <class T, int kGroups>
__global__ void topk_warp_kernel(const __grid_constant__ TopK problem) {
  using Select = WarpSelect<kGroups>;
  extern __shared__ uint32_t shared[];
  const int warp = threadIdx.x / kWarpSize;
  const int64_t number = int64_t{blockIdx.x} * (blockDim.x / kWarpSize) + warp;
  const Slice<T> slice(problem, number);
  await_prior_kernels();
  // A vote tells the compiler that the warp stays together, which it otherwise checks each round.
  if (__any_sync(kFullWarp, number >= problem.slices.count)) return;

  const int k = problem.k;
  const Select row(slice.input(), problem.slices.step, static_cast<int>(problem.slices.width));
  const uint32_t* chosen =
      row.select(k, Order(problem.largest), shared + warp * Select::shared_words(k));
#pragma unroll 1
  for (int rank = threadIdx.x % kWarpSize; rank < k; rank += kWarpSize) {
    slice.write(rank, chosen[rank]);
  }
}

}  // namespace

void topk_warp(const Context& context, const WarpTopKParams& params) {
  const TopK& problem = params.problem;
  dispatch_float(problem.dtype, [&]<class T>() {
    dispatch_groups(static_cast<int>(problem.slices.width), [&]<int kGroups>() {
      const LaunchShape shape{ceil_div(problem.slices.count, params.warps),
                              params.warps * kWarpSize,
                              params.warps * WarpSelect<kGroups>::shared_words(problem.k) * 4};
      launch<topk_warp_kernel<T, kGroups>>(context, shape, problem);
    });
  });
}

}  // namespace hpc
