// The statistic of the online softmax: a sum of exponentials, relative to the maximum so far.
#pragma once

#include <cfloat>

#include "device/math.cuh"

namespace hpc::probability {

// Subtracting before scaling keeps logits with a large common offset exact.
__device__ __forceinline__ float exp_below(float x, float max) {
  return fast_exp2((x - max) * kLog2E);
}

struct ExpSum {
  float max;
  float sum;

  // A finite maximum spares a run of -inf from (-inf) - (-inf).
  static __device__ __forceinline__ ExpSum identity() { return {-FLT_MAX, 0}; }

  static __device__ __forceinline__ ExpSum merge(ExpSum first, ExpSum second) {
    const bool first_leads = first.max >= second.max;
    const float lead = first_leads ? first.sum : second.sum;
    const float rest = first_leads ? second.sum : first.sum;
    const float scale = fast_exp2(-fabsf(first.max - second.max) * kLog2E);
    return {fmaxf(first.max, second.max), fmaf(rest, scale, lead)};
  }

  // Each value is announced, and only then added, so that a batch of them needs no rescaling.
  __device__ __forceinline__ void announce(float x) { max = fmaxf(max, x); }
  __device__ __forceinline__ void add(float x) { sum += exp_below(x, max); }
};

}  // namespace hpc::probability
