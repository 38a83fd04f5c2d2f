#include <cutlass/fast_math.h>

#include "conv/plane_gradient.h"
#include "core/launch.cuh"
#include "core/rows.h"
#include "device/activation.cuh"
#include "device/column_sum.h"
#include "device/pack.cuh"

namespace hpc::conv {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize, kPacksInFlight = 4;

// A block takes a range of one channel's packs, through all the images.
template <class T, int kSize>
__global__ void __launch_bounds__(kThreads)
    plane_gradient_kernel(const __grid_constant__ PlaneGradientParams params,
                          cutlass::FastDivmod plane_packs, int share) {
  using Values = Pack<T, kSize>;
  __shared__ float warp_sums[kWarps];
  const int channel = blockIdx.x % params.channels, part = blockIdx.x / params.channels;
  const int end = min((part + 1) * share, params.batch * plane_packs.divisor);
  await_prior_kernels();

  float sum = 0;
  for (int first = part * share + threadIdx.x; first < end; first += kThreads * kPacksInFlight) {
    Values grads[kPacksInFlight] = {}, saved[kPacksInFlight] = {};
    int64_t offsets[kPacksInFlight];
    const auto exists = [&](int i) { return first + i * kThreads < end; };
#pragma unroll
    for (int i = 0; i < kPacksInFlight; ++i) {
      int pack;
      const int64_t image = plane_packs.divmod(pack, first + i * kThreads);
      offsets[i] = (image * params.channels + channel) * params.plane + pack * kSize;
      if (exists(i)) grads[i] = Values::load(static_cast<const T*>(params.grad) + offsets[i]);
      if (exists(i) && params.saved) {
        saved[i] = Values::load(static_cast<const T*>(params.saved) + offsets[i]);
      }
    }
    with_activation(params.activation, [&]<Activation kKind>() {
      if constexpr (kKind != Activation::kNone) {
#pragma unroll
        for (int i = 0; i < kPacksInFlight; ++i) {
          grads[i] = Values::from(
              [&](int j) { return activation_gradient<kKind, T>(saved[i][j], grads[i][j]); });
        }
      }
    });
    float batch = 0;
#pragma unroll
    for (int i = 0; i < kPacksInFlight; ++i) {
      if (exists(i) && params.saved) grads[i].store(static_cast<T*>(params.through) + offsets[i]);
#pragma unroll
      for (int j = 0; j < kSize; ++j) batch += grads[i][j];
    }
    sum += batch;
  }
  if (!params.sums) return;
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    sum += __shfl_xor_sync(kFullWarp, sum, distance);
  }
  warp_sums[threadIdx.x / kWarpSize] = sum;
  __syncthreads();
  if (threadIdx.x) return;
  for (int warp = 1; warp < kWarps; ++warp) sum += warp_sums[warp];
  if (params.partials) {
    params.partials[blockIdx.x] = sum;
  } else {
    static_cast<T*>(params.sums)[channel] = static_cast<T>(sum);
  }
}

}  // namespace

void plane_gradient(const Context& context, const PlaneGradientParams& params) {
  dispatch_float(params.dtype, [&]<class T>() {
    dispatch_value<1, 4, kPackSize<T>>(params.pack < 4 ? 1 : params.pack, [&]<int kSize>() {
      const int packs = params.plane / kSize;
      const int share = ceil_div(params.batch * packs, params.parts);
      launch<plane_gradient_kernel<T, kSize>>(context,
                                              {int64_t{params.channels} * params.parts, kThreads},
                                              params, cutlass::FastDivmod(packs), share);
    });
  });
  if (params.partials) {
    column_sum(context,
               {params.partials, params.parts, params.channels, params.sums, params.dtype});
  }
}

}  // namespace hpc::conv
