#include "probability/exp_sum.cuh"
#include "probability/run.cuh"
#include "probability/softmax.h"

namespace hpc::probability {
namespace {

template <class T, class Wide>
struct Softmax : Operands<T, Absent, Wide> {
  using Statistic = ExpSum;
  struct Finisher {
    float max;
    float normalizer;  // The sum's logarithm or its reciprocal.
  };

  bool log;

  __device__ bool variant() const { return log; }

  template <bool>
  __device__ void add(ExpSum& statistic, float x, float, int) const {
    statistic.add(x);
  }

  __device__ Finisher finisher(ExpSum row, int64_t) const {
    return {row.max, log ? logf(row.sum) : fast_reciprocal(row.sum)};
  }

  template <bool kLog>
  __device__ float finish(Finisher row, float x, float, int) const {
    if constexpr (kLog) return (x - row.max) - row.normalizer;
    // exp2f keeps subnormal results, which fp16 could not hold anyway.
    const float exponent = (x - row.max) * kLog2E;
    return (std::is_same_v<Wide, fp16> ? fast_exp2(exponent) : exp2f(exponent)) * row.normalizer;
  }
};

}  // namespace

void softmax_forward(const Context& context, const SoftmaxParams& params) {
  dispatch_widened(params.dtype, params.widened, [&]<class T, class Wide>() {
    const Softmax<T, Wide> operation{{params.x, {}, params.out}, params.log};
    run<2, 4, 8>(context, operation, params.layout, params.workspace);
  });
}

}  // namespace hpc::probability
