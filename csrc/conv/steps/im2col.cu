// Writes out what every tap sees, so that the convolution becomes a dense product and reaches the
// tensor cores. The price is a buffer R x S times the size of the input, written and read back.
#include "conv/steps/index.cuh"
#include "conv/steps/steps.h"
#include "core/launch.cuh"
#include "core/rows.h"

namespace hpc::conv::steps {
namespace {

template <class T>
__global__ void __launch_bounds__(kThreads)
    unfold_kernel(const __grid_constant__ UnfoldParams params, int64_t count) {
  await_prior_kernels();
  const int64_t index = thread_index();
  if (index >= count) return;
  const Geometry& g = params.geometry;
  const auto [row, n, p, q] = Sizes{0, g.batch, g.out_height, g.out_width}.coordinates(index);
  const int s = row % g.kernel_w, r = row / g.kernel_w % g.kernel_h,
            c = row / g.kernel_w / g.kernel_h;
  static_cast<T*>(params.columns)[index] =
      tapped(static_cast<const T*>(params.x), g, n, c, p, q, r, s);
}

}  // namespace

void unfold(const Context& context, const UnfoldParams& params) {
  const Geometry& g = params.geometry;
  const int64_t count =
      Sizes{g.channels * g.kernel_h * g.kernel_w, g.batch, g.out_height, g.out_width}.count();
  dispatch_float(params.dtype, [&]<class T>() {
    launch<unfold_kernel<T>>(context, {ceil_div(count, kThreads), kThreads}, params, count);
  });
}

}  // namespace hpc::conv::steps
