#include "loss/scale_rows.h"
#include "probability/operation.cuh"

namespace hpc::loss {
namespace {

using namespace probability;

constexpr int kThreads = 256;

template <class Out, class In, int kSize>
__global__ void __launch_bounds__(kThreads) scale_rows_kernel(const ScaleRowsParams params) {
  const int64_t index = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * kSize;
  await_prior_kernels();
  if (index >= params.count) return;
  const auto in = Pack<In, kSize>::load(static_cast<const In*>(params.in) + index);
  const float scale = params.scales[params.width == params.count ? 0 : index / params.width];
  Pack<Out, kSize>::from([&](int i) {
    return in[i] * scale;
  }).store(static_cast<Out*>(params.out) + index);
}

}  // namespace

void scale_rows(const Context& context, const ScaleRowsParams& params) {
  dispatch_widened(params.dtype, params.widened, [&]<class Out, class In>() {
    dispatch_value<false, true>(params.packed, [&]<bool kPacked>() {
      constexpr int kSize = kPacked ? kPackSize<Out> : 1;
      launch<scale_rows_kernel<Out, In, kSize>>(
          context, {ceil_div(params.count, kThreads * kSize), kThreads}, params);
    });
  });
}

}  // namespace hpc::loss
