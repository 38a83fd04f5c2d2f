// A warp that holds whole rows of weights finds their deltas by itself, without reading the output.
#pragma once

#include "attention/scores.cuh"
#include "attention/slopes.cuh"

namespace hpc::attention {

// The sum of `term(i)` over each of the lane's two rows.
template <int kCount, class Term>
__device__ __forceinline__ float2 sum_rows(Term term) {
  float parts[4] = {};
#pragma unroll
  for (int i = 0; i < kCount; ++i) parts[i % 4] += term(i);
  const auto add = [](float a, float b) { return a + b; };
  return {join_in_row(parts[0] + parts[1], add), join_in_row(parts[2] + parts[3], add)};
}

__device__ __forceinline__ float of_row(float2 pair, int value) {
  return half_of(value) ? pair.y : pair.x;
}

// Where `target` is not null, and the rows exist.
__device__ __forceinline__ void store_deltas(float* target, int64_t first, float2 deltas,
                                             int rows_left) {
  const int below = threadIdx.x % 2 * 8;
  if (target && threadIdx.x % 4 < 2 && below < rows_left)
    target[first + below] = below ? deltas.y : deltas.x;
}

}  // namespace hpc::attention
