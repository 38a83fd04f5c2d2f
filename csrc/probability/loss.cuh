// What the two passes of the cross-entropy share. A sample's loss is the sum over its classes of
// -coefficient * log(softmax(x)). A label gives one class a coefficient; smoothing and probability
// targets give every class one, which makes the problem dense.
#pragma once

#include "probability/cross_entropy.h"
#include "probability/exp_sum.cuh"
#include "probability/run.cuh"

namespace hpc::probability {

// The dense part of a loss is mass * log(sum) + gap. With coefficients of one sign, nothing
// cancels.
struct alignas(16) DenseSums {
  using Exps = ExpSum<bf16>;  // The rounding in `gap` outweighs what compensation would win.
  Exps exps;
  float mass;  // The sum of the coefficients,
  float gap;   // and of coefficient * (max - x).

  static __device__ DenseSums identity() { return {Exps::identity(), 0, 0}; }

  static __device__ DenseSums merge(DenseSums first, DenseSums second) {
    const Exps exps = Exps::merge(first.exps, second.exps);
    return {exps, first.mass + second.mass, first.gap_to(exps.max) + second.gap_to(exps.max)};
  }

  __device__ void announce(float x) { exps.announce(x); }

  // The rise is kept finite, since the identity multiplies it by zero.
  __device__ float gap_to(float max) const {
    return fmaf(mass, fminf(max - exps.max, FLT_MAX), gap);
  }
};

// One or more samples' share of a mean.
struct alignas(8) Term {
  float loss;
  float weight;
};

inline Term* terms_in(void* workspace) { return static_cast<Term*>(workspace) + kMaxTotalBlocks; }

__device__ inline void write(const AnyFloats& tensor, int64_t index, float value) {
  if (tensor.dtype == DType::kFp32) {
    static_cast<float*>(tensor.data)[index] = value;
  } else if (tensor.dtype == DType::kBf16) {
    static_cast<bf16*>(tensor.data)[index] = static_cast<bf16>(value);
  } else {
    static_cast<fp16*>(tensor.data)[index] = static_cast<fp16>(value);
  }
}

__device__ __forceinline__ float read(const AnyFloats& tensor, int64_t index) {
  if (tensor.dtype == DType::kFp32) return static_cast<const float*>(tensor.data)[index];
  const uint16_t bits = static_cast<const uint16_t*>(tensor.data)[index];
  return (tensor.dtype == DType::kBf16 ? unpack_pair<bf16>(bits) : unpack_pair<fp16>(bits)).x;
}

__device__ __forceinline__ float weight_of(const LossProblem& problem, int64_t label) {
  return problem.weight.data ? read(problem.weight, label) : 1.0f;
}

__device__ __forceinline__ bool is_class(const LossProblem& problem, int64_t label) {
  return label >= 0 && label < problem.classes;
}

__host__ __device__ inline bool is_dense(const LossProblem& problem) {
  return problem.labels == nullptr || problem.floor > 0;
}

// Without the label's share, and so zero unless the problem is dense.
template <bool kWeighted>
__device__ __forceinline__ float dense_coefficient(const LossProblem& problem, float probability,
                                                   int index) {
  const float smoothed = fmaf(probability, problem.kept, problem.floor);
  if constexpr (!kWeighted) return smoothed;
  return smoothed * __ldg(static_cast<const float*>(problem.weight.data) + index);
}

inline float* divisor_of(const LossProblem& problem, int64_t samples) {
  return reinterpret_cast<float*>(problem.summaries + samples);
}

// Calls `body<T, Probability, kDense>()`, where Probability is Absent if there are labels.
template <class Body>
void dispatch_loss(const LossProblem& problem, Body&& body) {
  dispatch_widened(problem.dtype, problem.widened, [&]<class T, class Wide>() {
    if (problem.labels == nullptr) return body.template operator()<T, Wide, true>();
    if (is_dense(problem)) return body.template operator()<T, Absent, true>();
    body.template operator()<T, Absent, false>();
  });
}

}  // namespace hpc::probability
