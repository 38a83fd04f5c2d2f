// Which channels turn together, and where they lie.
#pragma once

#include "rotary/rope.h"

namespace hpc {

// out[c] = x[c] * cos[c] + sign * x[partner] * sin[c]
struct Partner {
  int channel;
  float sign;
};

__device__ __forceinline__ Partner partner_of(int channel, int rotated, bool interleaved) {
  const int distance = interleaved ? 1 : rotated / 2;
  const bool is_first = interleaved ? channel % 2 == 0 : channel < distance;
  return is_first ? Partner{channel + distance, -1.0f} : Partner{channel - distance, 1.0f};
}

__device__ __forceinline__ int64_t row_offset(const HeadStrides& strides, int batch, int head,
                                              int position) {
  return batch * strides.batch + head * strides.head + position * strides.position;
}

__device__ __forceinline__ int64_t row_offset(const TableStrides& strides, int batch,
                                              int position) {
  return batch * strides.batch + position * strides.position;
}

template <class Body>
void dispatch_rope_dtypes(const RopeLayout& layout, Body&& body) {
  dispatch_float(layout.dtype, [&]<class T>() {
    if (layout.fp32_tables) return body.template operator()<T, float>();
    body.template operator()<T, T>();
  });
}

}  // namespace hpc
