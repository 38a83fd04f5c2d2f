// The running softmax of a warp's 16 rows, over scores held as scores.cuh describes.
#pragma once

#include "attention/scores.cuh"
#include "device/math.cuh"

namespace hpc::attention {

// What a row has come to: its weights sum to `total`, and are relative to `peak`.
struct RowTotal {
  float peak, total;
};

// A weight is 2^(gain * (score - peak)). The peak lags the row's maximum by up to kSlack powers of
// two, so that the sums of weighted values seldom need a correction.
class RunningSoftmax {
  static constexpr float kSlack = 8.0f;
  // Past this, gain * peak is rounded too coarsely to be subtracted after the product.
  static constexpr float kLargePeak = 4096.0f;

 public:
  // Turns scores into weights. Returns whether `correct` must follow.
  template <bool kFirst, int kCount>
  __device__ __forceinline__ bool weigh(float (&scores)[kCount], float gain) {
    float highest[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int i = 4; i < kCount; ++i) highest[i % 4] = fmaxf(highest[i % 4], scores[i]);
    const float own[2] = {fmaxf(highest[0], highest[1]), fmaxf(highest[2], highest[3])};
    const bool moves = kFirst || is_large_ ||
                       __any_sync(kFullWarp, (own[0] - peak_[0]) * gain > kSlack ||
                                                 (own[1] - peak_[1]) * gain > kSlack);
    if (moves) {
      move_peaks<kFirst>(own, gain);
      if (is_large_) {
        // A shuffle keeps this a branch. Predicated, it would cost its time in any case.
        const float peaks[2] = {__shfl_xor_sync(kFullWarp, finite_peak(0), 1), finite_peak(1)};
#pragma unroll
        for (int i = 0; i < kCount; ++i) scores[i] -= peaks[half_of(i)];
      }
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], gain, offset_[half_of(i)]));
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) total_[half_of(i)] += scores[i];
    return moves;
  }

  template <int kCount>
  __device__ __forceinline__ void correct(float (&sums)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] *= correction_[half_of(i)];
  }

  // For the whole warp.
  __device__ __forceinline__ RowTotal finish(int half) const {
    return {finite_peak(half), join_in_row(total_[half], [](float a, float b) { return a + b; })};
  }

  static __device__ __forceinline__ float logarithm(float total) { return __logf(total); }

 private:
  __device__ __forceinline__ float finite_peak(int half) const {
    return peak_[half] == -INFINITY ? 0.0f : peak_[half];
  }

  template <bool kFirst>
  __device__ __forceinline__ void move_peaks(const float (&own)[2], float gain) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float before = kFirst ? -INFINITY : peak_[half];
      peak_[half] =
          fmaxf(before, join_in_row(own[half], [](float a, float b) { return fmaxf(a, b); }));
      if constexpr (!kFirst) correction_[half] = fast_exp2((before - finite_peak(half)) * gain);
      total_[half] = kFirst ? 0.0f : total_[half] * correction_[half];
      offset_[half] = -finite_peak(half) * gain;
    }
    is_large_ = __any_sync(kFullWarp, fmaxf(fabsf(offset_[0]), fabsf(offset_[1])) > kLargePeak);
    if (is_large_) offset_[0] = offset_[1] = 0.0f;
  }

  float peak_[2], offset_[2], total_[2], correction_[2];
  bool is_large_;
};

// Stores the statistics of a lane's two rows, the first of which has `rows_left` from it on.
// Returns what their sums of weighted values are to be multiplied by. `unit` takes a peak to
// natural logarithms.
template <class Softmax>
__device__ __forceinline__ float2 close_rows(const AttentionCall& call, const Softmax& softmax,
                                             float unit, int head, int64_t statistic,
                                             int rows_left) {
  // Even lanes work out the first row, and odd ones the second.
  const RowTotal first = softmax.finish(0), second = softmax.finish(1);
  const int below = threadIdx.x % 2 * 8;
  float peak = __fmul_rn(below ? second.peak : first.peak, unit);
  float total = below ? second.total : first.total, share = call.scoring.dropout.rescale;
  if (call.scoring.sinks) {
    const float sink = call.scoring.sinks[head], top = total == 0.0f ? sink : fmaxf(peak, sink);
    if (sink != -INFINITY) {
      share = total == 0.0f ? 0.0f : fast_exp2((peak - top) * kLog2E);
      total = fmaf(total, share, fast_exp2((sink - top) * kLog2E)), peak = top;
    }
  }
  // A division would call a subroutine, for ranges that a total never reaches.
  const float rough = fast_reciprocal(total);
  const float factor = total == 0.0f ? 0.0f : share * fmaf(fmaf(-total, rough, 1.0f), rough, rough);
  const float lse = Softmax::logarithm(total) + (call.peaks ? 0.0f : peak);
  float* target = threadIdx.x % 4 < 2 ? call.lse : call.peaks;
  if (target && below < rows_left) target[statistic + below] = threadIdx.x % 4 < 2 ? lse : peak;
  const float other = __shfl_xor_sync(kFullWarp, factor, 1);
  return below ? float2{other, factor} : float2{factor, other};
}

}  // namespace hpc::attention
