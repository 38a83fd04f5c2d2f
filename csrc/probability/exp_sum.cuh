// The statistic of the online softmax: a sum of exponentials, relative to the maximum so far.
#pragma once

#include <cfloat>
#include <type_traits>

#include "device/math.cuh"

namespace hpc::probability {

// Subtracting before scaling keeps logits with a large common offset exact.
__device__ __forceinline__ float exp_below(float x, float max) {
  return fast_exp2((x - max) * kLog2E);
}

struct PlainSum {
  float value;

  __device__ __forceinline__ void add(float term) { value += term; }
  __device__ __forceinline__ void add(PlainSum other, float scale) {
    value = fmaf(other.value, scale, value);
  }
  __device__ __forceinline__ float log() const { return logf(value); }
  __device__ __forceinline__ float reciprocal() const { return fast_reciprocal(value); }
};

// Keeps what its additions round off, which an fp32 result would show. No term is negative.
struct CompensatedSum {
  float value;
  float low;

  __device__ __forceinline__ void add(float term) {
    const float sum = value + term;
    low += (fmaxf(value, term) - sum) + fminf(value, term);
    value = sum;
  }
  __device__ __forceinline__ void add(CompensatedSum other, float scale) {
    low = fmaf(other.low, scale, low);
    add(__fmul_rn(other.value, scale));
  }
  __device__ __forceinline__ float log() const {
    return fmaf(low, fast_reciprocal(value), logf(value));
  }
  __device__ __forceinline__ float reciprocal() const {
    const float guess = fast_reciprocal(value);
    return fmaf(guess, fmaf(-guess, low, fmaf(-guess, value, 1)), guess);
  }
};

// For results of type T.
template <class T>
struct ExpSum {
  float max;
  std::conditional_t<sizeof(T) == 4, CompensatedSum, PlainSum> sum;

  // A finite maximum spares a run of -inf from (-inf) - (-inf).
  static __device__ __forceinline__ ExpSum identity() { return {-FLT_MAX, {}}; }

  static __device__ __forceinline__ ExpSum merge(ExpSum first, ExpSum second) {
    const bool first_leads = first.max >= second.max;
    auto sum = first_leads ? first.sum : second.sum;
    sum.add(first_leads ? second.sum : first.sum,
            fast_exp2(-fabsf(first.max - second.max) * kLog2E));
    return {fmaxf(first.max, second.max), sum};
  }

  // A batch's largest value is announced before any is added, so that none needs rescaling.
  __device__ __forceinline__ void announce(float x) { max = fmaxf(max, x); }
  __device__ __forceinline__ void add(float x) { sum.add(exp_below(x, max)); }
};

}  // namespace hpc::probability
