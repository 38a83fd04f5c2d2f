// Filters of up to 7 rows and 8 columns on tensor cores. A warp rolls down 16 strips of a channel,
// each 8 columns wide. Each row of the source is loaded once, as a 16 x 16 matrix of strips by
// columns, and meets the banded (Toeplitz) matrix of every row of the filter.
#pragma once

#include "conv/depthwise/depthwise.h"
#include "conv/depthwise/warp.cuh"
#include "tile/sm80/instructions.cuh"

namespace hpc::conv::depthwise {

constexpr int kStripColumns = 8, kStrips = 16;

// A lane's place in the fragments of mma: it has columns `pair()` and the next of row `line()`.
__device__ __forceinline__ int line() { return threadIdx.x % kWarpSize / 4; }
__device__ __forceinline__ int pair() { return threadIdx.x % 4 * 2; }

// The same half of each word, side by side.
__device__ __forceinline__ uint32_t halves(uint32_t first, uint32_t second, bool upper = false) {
  return __byte_perm(first, second, upper ? 0x7632 : 0x5410);
}

// The filter may lack the last row, which is then zeros.
template <int kRows>
__device__ __forceinline__ void load_band(const Task& task, int filter,
                                          uint32_t (&band)[kRows][2]) {
  const int width = task.pass.columns.taps;
  const uint16_t* weights = static_cast<const uint16_t*>(task.filter.weight) + filter * task.taps();
  // A lane's weight falls in the band's near or far half. A loaded word's upper bytes are zeros.
  const uint16_t* own[2];
  unsigned near = 0, far = 0;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int lag = pair() + i - line(), s = lag & 7;
    own[i] = weights + task.stored(min(s, width - 1));
    const unsigned bytes = s >= width ? 0x22 : i ? 0x54 : 0x10;
    near |= (lag < 0 ? 0x22 : bytes) << 8 * i, far |= (lag < 0 ? bytes : 0x22) << 8 * i;
  }
  const int step = task.pass.transposed ? -width : width;
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const bool exists = r < kRows - 1 || r < task.pass.rows.taps;
    const uint32_t first = exists ? own[0][r * step] : 0, second = exists ? own[1][r * step] : 0;
    band[r][0] = __byte_perm(first, second, near), band[r][1] = __byte_perm(first, second, far);
  }
}

// open[r] has met the filter's rows up to r, so the last is finished.
template <class T, int kRows>
__device__ __forceinline__ void roll(const sm80::Fragment& row, const uint32_t (&band)[kRows][2],
                                     float (&open)[kRows][4], float bias = 0) {
#pragma unroll
  for (int r = kRows - 1; r >= 0; --r) {
#pragma unroll
    for (int i = 0; i < 4; ++i) open[r][i] = r ? open[max(r - 1, 0)][i] : bias;
    sm80::multiply_add<T>(open[r], row, band[r][0], band[r][1]);
  }
}

// The weight's gradient sums over the strips: products[r] is 16 columns of the source by 8 of the
// partner's row from r steps ago.
template <class T, int kRows>
__device__ __forceinline__ void roll(const sm80::Fragment& row, uint2 partner,
                                     uint2 (&partners)[kRows], float (&products)[kRows][4],
                                     float& bias) {
#pragma unroll
  for (int r = kRows - 1; r >= 0; --r) {
    partners[r] = partner;
    if (r > 0) partners[r] = partners[r - 1];
    sm80::multiply_add<T>(products[r], row, partners[r].x, partners[r].y);
  }
  const float2 first = unpack_pair<T>(partner.x), second = unpack_pair<T>(partner.y);
  bias += (first.x + first.y) + (second.x + second.y);
}

// A tap's gradient is the sum of one diagonal.
template <int kRows>
__device__ __forceinline__ void store_diagonals(const Task& task, float* partials,
                                                const float (&products)[kRows][4], float bias) {
  const int width = task.pass.columns.taps;
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float upper = products[r][i], lower = products[r][2 + i];
      const float own = line() >= pair() + i ? upper : lower;
      sum += __shfl_sync(kFullWarp, own, threadIdx.x + 4 * (pair() + i));
    }
    sum += __shfl_xor_sync(kFullWarp, sum, 1);
    sum += __shfl_xor_sync(kFullWarp, sum, 2);
    if (pair() == 0 && line() < width && r < task.pass.rows.taps)
      partials[r * width + line()] = sum;
  }
  bias = warp_sum(bias);
  if (threadIdx.x % kWarpSize == 0) partials[task.taps()] = bias;
}

template <class Body>
void dispatch_rows(const Task& task, Body body) {
  dispatch_half(task.pass.dtype, [&]<class T>() {
    dispatch_value<3, 5, 7>(task.pass.rows.taps | 1,
                            [&]<int kRows>() { body.template operator()<T, kRows>(); });
  });
}

}  // namespace hpc::conv::depthwise
