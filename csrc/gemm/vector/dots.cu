#include <cutlass/fast_math.h>

#include <bit>

#include "core/launch.cuh"
#include "core/rows.h"
#include "gemm/thin/output.cuh"
#include "gemm/vector/vector.h"

namespace hpc::thin {
namespace {

constexpr int kMostThreads = 1024;

struct DotsArguments {
  Strided x, weight;
  Output output;
  cutlass::FastDivmod columns, rows;
  int outputs, lane_shift;
};

// The first lane gets the total.
__device__ __forceinline__ float sum_over(int lanes, float sum) {
  __shared__ float warp_sums[kMostThreads / kWarpSize];
  const auto within_warp = [&](int count) {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      // A branch takes about as long as a shuffle.
      if ((distance == 1 || distance == 4) && distance >= count) break;
      const float other = __shfl_xor_sync(kFullWarp, sum, distance);
      if (distance < count) sum += other;
    }
  };
  within_warp(lanes);
  if (lanes <= kWarpSize) return sum;
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  if (lane == 0) warp_sums[warp] = sum;
  __syncthreads();
  sum = warp_sums[(warp + lane) % kWarpSize];
  within_warp(lanes / kWarpSize);
  return sum;
}

template <class T, class Out, int kLoads>
__global__ void __launch_bounds__(kMostThreads)
    dots_kernel(const __grid_constant__ DotsArguments arguments) {
  const int lanes = 1 << arguments.lane_shift, lane = threadIdx.x & (lanes - 1);
  const int index =
      blockIdx.x * (blockDim.x >> arguments.lane_shift) + (threadIdx.x >> arguments.lane_shift);
  int row, column;
  const int batch = arguments.rows.divmod(row, arguments.columns.divmod(column, index));
  const T* x = arguments.x.at<T>(batch, row, lane);
  const T* weight = arguments.weight.at<T>(batch, column, lane);
  int64_t x_step = arguments.x.strides.column * lanes;
  int64_t weight_step = arguments.weight.strides.column * lanes;
  const bool exists = index < arguments.outputs, finishes = exists && lane == 0;
  int left = exists ? (arguments.output.size.k - lane + lanes - 1) >> arguments.lane_shift : 0;
  OutputRun<Out, 1> run(arguments.output, batch, row, column);
  run.settle_addresses();
  settle(x, weight, x_step, weight_step, left);
  await_prior_kernels();
  if (finishes) run.load_addends();
  float sum = 0;
#pragma unroll 1
  do {
    T xs[kLoads] = {}, weights[kLoads] = {};
#pragma unroll
    for (int i = 0; i < kLoads; ++i, x += x_step, weight += weight_step) {
      if (i < left) xs[i] = *x, weights[i] = *weight;
    }
    // Short chains round less.
    float chain = 0;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      chain = fmaf(static_cast<float>(xs[i]), static_cast<float>(weights[i]), chain);
    }
    sum += chain;
    left -= kLoads;
  } while (left > 0);
  sum = sum_over(lanes, sum);
  if (finishes) run.finish({sum});
}

}  // namespace

void dot_products(const Context& context, const DotsParams& params) {
  const auto& [x, weight, output, dtype, lanes, threads] = params;
  const ProductSize& size = output.size;
  const int64_t outputs = int64_t{size.batch} * size.m * size.n;
  require(outputs < 1 << 30 && threads % lanes == 0, "outputs that fit the grid");
  const DotsArguments arguments{x,
                                weight,
                                output,
                                size.n,
                                size.m,
                                static_cast<int>(outputs),
                                std::countr_zero<unsigned>(lanes)};
  const LaunchShape shape{ceil_div(outputs, threads / lanes), threads};
  dispatch_float(dtype, [&]<class T>() {
    dispatch_value<2, 8>(size.k <= 2 * lanes ? 2 : 8, [&]<int kLoads>() {
      if (output.is_fp32) return launch<dots_kernel<T, float, kLoads>>(context, shape, arguments);
      launch<dots_kernel<T, T, kLoads>>(context, shape, arguments);
    });
  });
}

}  // namespace hpc::thin
