// A warp's 16 rows in fp32: their softmax, their parts and their stores.
#pragma once

#include "attention/softmax.cuh"
#include "tile/fp32_split.cuh"

namespace hpc::attention::wide {

// Scores and gradients have no bounds to scale by, so they keep fp32's own range.
__device__ __forceinline__ SplitPair parts_of(float first, float second) {
  return split_pair(first, second, 1.0f);
}

// Unlike `RunningSoftmax`, this keeps the true maximum and subtracts it before anything is rounded,
// so the largest weights are the most accurate.
class ExactSoftmax {
 public:
  // Turns scores into weights, and returns what the sums so far are to be multiplied by.
  template <int kCount>
  __device__ __forceinline__ float2 weigh(float (&scores)[kCount], float gain) {
    float highest[2] = {peak_[0], peak_[1]}, corrections[2], totals[4] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) highest[half_of(i)] = fmaxf(highest[half_of(i)], scores[i]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float before = peak_[half];
      peak_[half] = join_in_row(highest[half], [](float a, float b) { return fmaxf(a, b); });
      highest[half] = finite_peak(half);
      corrections[half] = fast_exp2((before - highest[half]) * gain);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = fast_exp2((scores[i] - highest[half_of(i)]) * gain);
      totals[i % 4] += scores[i];
    }
    total_[0] = fmaf(total_[0], corrections[0], totals[0] + totals[1]);
    total_[1] = fmaf(total_[1], corrections[1], totals[2] + totals[3]);
    return {corrections[0], corrections[1]};
  }

  // For the whole warp.
  __device__ __forceinline__ RowTotal finish(int half) const {
    return {finite_peak(half), join_in_row(total_[half], [](float a, float b) { return a + b; })};
  }

  static __device__ __forceinline__ float logarithm(float total) { return logf(total); }

 private:
  __device__ __forceinline__ float finite_peak(int half) const {
    return peak_[half] == -INFINITY ? 0.0f : peak_[half];
  }

  float peak_[2] = {-INFINITY, -INFINITY}, total_[2] = {};
};

// As `store_rows`. The offset may include a first column, from which `depth` then counts.
template <int kCount>
__device__ __forceinline__ void store_sums(const float (&sums)[kCount], float2 factors,
                                           const Heads& target, int64_t offset, int rows_left,
                                           int depth) {
  float* row = static_cast<float*>(target.data) + offset + lane_column();
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    const float factor = half_of(i) ? factors.y : factors.x;
    if (8 * half_of(i) < rows_left && column_of(i) < depth - lane_column()) {
      *reinterpret_cast<float2*>(row + 8 * half_of(i) * target.row_stride + column_of(i)) = {
          sums[i] * factor, sums[i + 1] * factor};
    }
  }
}

}  // namespace hpc::attention::wide
