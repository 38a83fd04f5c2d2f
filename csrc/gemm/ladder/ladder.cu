// A step is a struct that gives its block's size and its share of the output, and `run`s on it.
#include "core/launch.cuh"
#include "gemm/ladder/steps/coalesced.cuh"
#include "gemm/ladder/steps/double_buffer.cuh"
#include "gemm/ladder/steps/mma.cuh"
#include "gemm/ladder/steps/naive.cuh"
#include "gemm/ladder/steps/register_tiled.cuh"
#include "gemm/ladder/steps/tiled.cuh"
#include "gemm/ladder/steps/wmma.cuh"

namespace hpc::ladder {
namespace {

template <class Kernel, class T>
__global__ void __launch_bounds__(Kernel::kThreads, 1)
    step_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(128) char memory[];
  await_prior_kernels();
  const auto share = Share<T>::of_block(params, Kernel::kRows, Kernel::kColumns);
  Kernel::run(share, *reinterpret_cast<typename Kernel::Shared*>(memory));
}

template <template <class> class Kernel>
void launch_step(const Context& context, const Params& params) {
  dispatch_float(params.dtype, [&]<class T>() {
    using Chosen = Kernel<T>;
    const ProductSize& size = params.size;
    const int64_t blocks =
        int64_t{size.batch} * ceil_div(size.m, Chosen::kRows) * ceil_div(size.n, Chosen::kColumns);
    launch<step_kernel<Chosen, T>>(
        context, {blocks, Chosen::kThreads, sizeof(typename Chosen::Shared)}, params);
  });
}

}  // namespace

void gemm(const Context& context, const Params& params) {
  static constexpr decltype(&gemm) kSteps[] = {
      launch_step<Naive>,        launch_step<Coalesced>,     launch_step<Tiled>,
      launch_step<DoubleBuffer>, launch_step<RegisterTiled>, launch_step<Wmma>,
      launch_step<Mma>};
  kSteps[static_cast<int>(params.step)](context, params);
}

}  // namespace hpc::ladder
