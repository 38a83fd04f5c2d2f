// A row's mean and variance, from sums about a pivot that is within a deviation of the mean, so
// that nothing large cancels. Zero is such a pivot for most rows; the others are measured again
// about their mean. RMSNorm leaves `pivot` and `sum` at zero.
#pragma once

#include <cfloat>

#include "device/math.cuh"
#include "device/row_reducer.cuh"

namespace hpc {

struct Moments {
  float count;
  float pivot;
  float sum;      // Of x - pivot,
  float squares;  // and of its square.

  __device__ __forceinline__ Moments about(float new_pivot) const {
    const float shift = pivot - new_pivot, new_sum = sum + count * shift;
    return {count, new_pivot, new_sum, squares + shift * (sum + new_sum)};
  }

  static __device__ __forceinline__ Moments identity() { return {}; }
  static __device__ __forceinline__ Moments merge(Moments first, Moments second) {
    const float count = first.count + second.count;
    const float weight = second.count * fast_reciprocal(fmaxf(count, 1.0f));
    const float pivot = first.pivot + (second.pivot - first.pivot) * weight;
    first = first.about(pivot), second = second.about(pivot);
    return {count, pivot, first.sum + second.sum, first.squares + second.squares};
  }
};

// Maps an element of a row to its value at zero mean and unit variance.
struct Standardizer {
  float pivot, excess;  // The mean is their sum.
  float scale;

  __device__ __forceinline__ Standardizer(const Moments& row, float per_column, float eps)
      : pivot(row.pivot), excess(row.sum * per_column) {
    const float variance = row.squares * per_column - excess * excess;
    const float spread = (variance < 0 ? 0 : variance) + eps;  // fmaxf would drop a NaN.
    scale = rsqrtf(spread);
  }

  __device__ __forceinline__ float operator()(float x) const {
    return fmaf(x - pivot, scale, -(excess * scale));
  }
};

// Given a part's moments about zero, calls `measure_about(pivot)` if they will not do. The rows of
// a warp go together, but those that were fine get a pivot of zero and so the same bits again.
template <class MeasureAbout>
__device__ __forceinline__ void recenter(const Moments& about_zero, MeasureAbout measure_about) {
  const float mean = about_zero.sum * fast_reciprocal(about_zero.count);
  const bool fine = 2 * mean * about_zero.sum <= fminf(about_zero.squares, FLT_MAX);
  if (__builtin_expect(!__all_sync(kFullWarp, fine), 0)) measure_about(fine ? 0.0f : mean);
}

}  // namespace hpc
