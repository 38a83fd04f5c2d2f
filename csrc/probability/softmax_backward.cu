#include "device/math.cuh"
#include "probability/run.cuh"
#include "probability/softmax.h"

namespace hpc::probability {
namespace {

// y * (g - sum(g * y)), or for the logarithm g - exp(y) * sum(g).
template <class T, class Wide>
struct SoftmaxGradient : Operands<Wide, Wide, T> {
  using Statistic = Sums<1>;
  using Finisher = float;

  bool log;

  __device__ bool variant() const { return log; }

  template <bool kLog>
  __device__ void add(Sums<1>& sum, float grad, float y, int) const {
    sum.values[0] += kLog ? grad : grad * y;
  }

  __device__ float finisher(Sums<1> sum, int64_t) const { return sum.values[0]; }

  template <bool kLog>
  __device__ float finish(float sum, float grad, float y, int) const {
    return kLog ? grad - fast_exp2(y * kLog2E) * sum : y * (grad - sum);
  }
};

}  // namespace

void softmax_backward(const Context& context, const SoftmaxBackwardParams& params) {
  dispatch_widened(params.dtype, params.widened, [&]<class T, class Wide>() {
    const SoftmaxGradient<T, Wide> operation{{params.grad, params.out, params.grad_x}, params.log};
    run<2, 4>(context, operation, params.layout, params.workspace);
  });
}

}  // namespace hpc::probability
