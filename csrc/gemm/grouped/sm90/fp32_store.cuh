// An fp32 output leaves no registers to wait in, so it is stored at once. Whether the sum's rows or
// its columns lie along the output's dense side, a warp's stores fill whole sectors.
#pragma once

#include "device/pack.cuh"

namespace hpc::sm90 {

// The matrix that a block's sums go to. Only the columns in [begin, end) are stored.
struct Fp32Target {
  float* data;
  int row_stride, column_stride;
  int rows, begin, end;
};

// `row` and `column` are the tile's first. `bias(row)` is added.
template <int kValues, class Bias>
__device__ __forceinline__ void store_fp32(const float (&values)[kValues], const Fp32Target& target,
                                           int row, int column, Bias bias) {
  const int lane = threadIdx.x % kWarpSize;
  const int own_column = column + lane % 4 * 2;
  const unsigned width = target.end - target.begin;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int own_row = row + threadIdx.x / kWarpSize * 16 + half * 8 + lane / 4;
    if (own_row >= target.rows) continue;
    const float added = bias(own_row);
    float* place = target.data + int64_t{own_row} * target.row_stride +
                   int64_t{own_column} * target.column_stride;
    const bool is_paired = target.column_stride == 1 && reinterpret_cast<uintptr_t>(place) % 8 == 0;
#pragma unroll
    for (int group = 0; group < kValues / 4; ++group, place += int64_t{8} * target.column_stride) {
      const unsigned index = own_column + 8 * group - target.begin;
      const float* sums = &values[4 * group + 2 * half];
      const float2 pair{sums[0] + added, sums[1] + added};
      const bool has_first = index < width, has_second = index + 1 < width;
      const bool has_pair = is_paired && has_first && has_second;
      if (has_pair) *reinterpret_cast<float2*>(place) = pair;
      if (!has_pair && has_first) place[0] = pair.x;
      if (!has_pair && has_second) place[target.column_stride] = pair.y;
    }
  }
  __syncwarp();
}

}  // namespace hpc::sm90
