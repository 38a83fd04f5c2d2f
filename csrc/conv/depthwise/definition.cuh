// The sums as they are defined, a product at a time. The fast kernels also multiply by zeros that
// only fill their tiles, which turns an inf into NaN: they come here for any sum that is not
// finite.
#pragma once

#include "conv/depthwise/depthwise.h"

namespace hpc::conv::depthwise {

// Where the tap reads the source, or a negative number if it does not.
__device__ __forceinline__ int source_of(const Window& window, bool transposed, int place,
                                         int tap) {
  int at = place * (transposed ? 1 : window.stride) + tap * window.dilation - window.padding;
  if (transposed && window.stride > 1) at = at % window.stride ? -1 : at / window.stride;
  return at < window.source ? at : -1;
}

// One filter's sum at one place. Nothing can follow a NaN, so the sum ends at the first.
template <class T>
__device__ __forceinline__ float filtered_at(const Task& task, const T* plane, int filter, int row,
                                             int column) {
  const Pass& pass = task.pass;
  const T* weights = static_cast<const T*>(task.filter.weight) + int64_t{filter} * task.taps();
  float total = 0;
#pragma unroll 1
  for (int r = 0; r < pass.rows.taps && !isnan(total); ++r) {
    const int h = source_of(pass.rows, pass.transposed, row, r);
    if (h < 0) continue;
    float sum = 0;
#pragma unroll 1
    for (int s = 0; s < pass.columns.taps; ++s) {
      const int w = source_of(pass.columns, pass.transposed, column, s);
      if (w < 0) continue;
      const float value = plane[h * task.source.strides.row + w * task.source.strides.column];
      sum = fmaf(value, weights[task.stored(r * pass.columns.taps + s)], sum);
    }
    total += sum;
  }
  return total;
}

}  // namespace hpc::conv::depthwise
