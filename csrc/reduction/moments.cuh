// A row's mean and variance, from sums about a pivot near the mean. Nothing large cancels, and what
// rounding took from the pivot is still in `sum`. RMSNorm leaves both at zero.
#pragma once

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
  float pivot, excess, scale;  // The mean is pivot + excess.

  __device__ __forceinline__ Standardizer(const Moments& row, float per_column, float eps)
      : pivot(row.pivot), excess(row.sum * per_column) {
    const float variance = row.squares * per_column - excess * excess;
    scale = rsqrtf((variance < 0 ? 0 : variance) + eps);  // fmaxf would drop a NaN.
  }

  __device__ __forceinline__ float operator()(float x) const {
    return fmaf(x - pivot, scale, -(excess * scale));
  }
};

// About the mean of the block's part of the row. `pack_at(slot)` gives the thread's elements.
template <class Share, class PackAt>
__device__ __forceinline__ float find_pivot(const Share& share, RowReducer& reducer,
                                            PackAt pack_at) {
  float halves[2] = {};
  share.for_each_pack([&](int slot) {
    const auto pack = pack_at(slot);
    share.for_each_in(slot, [&](int i) { halves[i % 2] += pack[i]; });
  });
  const float sum = reducer.within_part(Sums<1>{halves[0] + halves[1]}).values[0];
  return sum * fast_reciprocal(share.count);
}

}  // namespace hpc
