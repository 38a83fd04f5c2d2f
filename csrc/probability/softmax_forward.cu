#include "probability/exp_sum.cuh"
#include "probability/run.cuh"
#include "probability/softmax.h"

namespace hpc::probability {
namespace {

template <class T, class Wide>
struct Softmax : Operands<T, Absent, Wide> {
  using Statistic = ExpSum<Wide>;
  static constexpr bool kAddsByVariant = false;
  struct Finisher {
    float max;
    float normalizer;  // The sum's logarithm or its reciprocal.
  };

  bool log;

  __device__ bool variant() const { return log; }

  template <bool>
  __device__ void add(Statistic& statistic, float x, float, int) const {
    statistic.add(x);
  }

  __device__ Finisher finisher(Statistic row, int64_t) const {
    return {row.max, log ? row.sum.log() : row.sum.reciprocal()};
  }

  template <bool kLog>
  __device__ float finish(Finisher row, float x, float, int) const {
    if constexpr (kLog) return (x - row.max) - row.normalizer;
    if constexpr (sizeof(Wide) == 4) return exp2f((x - row.max) * kLog2E) * row.normalizer;
    // As exp2f, this keeps subnormal results. It is free, but costs bits that only fp32 would show.
    return fast_exp2(fmaf(x - row.max, kLog2E, 8)) * (row.normalizer * 0x1p-8f);
  }
};

}  // namespace

void softmax_forward(const Context& context, const SoftmaxParams& params) {
  dispatch_widened(params.dtype, params.widened, [&]<class T, class Wide>() {
    const Softmax<T, Wide> operation{{params.x, {}, params.out}, params.log};
    run<2, 4, 9>(context, operation, params.layout, params.workspace);
  });
}

}  // namespace hpc::probability
