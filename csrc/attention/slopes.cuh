// Backward's arithmetic on a warp's scores. With P the weights and dP their gradient, the gradient
// of a score is its slope, P * (dP - delta), where delta is the row's sum of P * dP.
#pragma once

#include "attention/params.h"
#include "device/math.cuh"

namespace hpc::attention {

// What backward knows of a query's row.
struct RowStatistics {
  float offset;  // To the power of two that gives a weight. -inf if the row has none.
  float delta;
  float peak;

  static __device__ __forceinline__ float offset_of(float lse) {
    return lse == -INFINITY ? lse : -lse * kLog2E;
  }

  static __device__ __forceinline__ RowStatistics load(const AttentionCall& call,
                                                       const float* deltas, int64_t index,
                                                       bool exists, bool general) {
    return {offset_of(exists ? call.lse[index] : -INFINITY), exists ? deltas[index] : 0.0f,
            general && exists && call.peaks ? call.peaks[index] : 0.0f};
  }
};

// A plain score is still unscaled. A general weight may be negated, which says that it was dropped.
template <bool kGeneral>
class Slopes {
 public:
  __device__ explicit Slopes(const Scoring& scoring)
      : gain_(kGeneral ? kLog2E : scoring.scale * kLog2E),
        inverse_cap_(scoring.softcap == 0.0f ? 0.0f : fast_reciprocal(scoring.softcap)),
        rescale_(scoring.dropout.rescale) {}

  __device__ __forceinline__ float weight(float score, float offset, float peak) const {
    return fast_exp2(fmaf(kGeneral ? score - peak : score, gain_, offset));
  }

  // The cap's derivative. It is zero for a hidden score. There is no cap beside a mask.
  __device__ __forceinline__ float through_cap(float score) const {
    if constexpr (!kGeneral) return 1.0f;
    const float tanh = score * inverse_cap_;
    return fmaxf(fmaf(-tanh, tanh, 1.0f), 0.0f);
  }

  __device__ __forceinline__ float slope(float weight, float weight_grad, float delta) const {
    if constexpr (!kGeneral) return weight * (weight_grad - delta);
    return fabsf(weight) * fmaf(weight_grad, signbit(weight) ? 0.0f : rescale_, -delta);
  }

 private:
  float gain_, inverse_cap_, rescale_;
};

}  // namespace hpc::attention
