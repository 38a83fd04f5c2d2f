// Stores a warp's 16 rows of sums straight from registers, 16 bytes a lane.
#pragma once

#include "attention/scores.cuh"

namespace hpc::attention {

// Each of a row's four lanes holds one word of four packs, and gets one whole pack.
__device__ __forceinline__ void transpose_in_row(uint32_t (&words)[4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = threadIdx.x & bit;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i & bit) continue;
      const uint32_t got = __shfl_xor_sync(kFullWarp, upper ? words[i] : words[i | bit], bit);
      words[i] = upper ? got : words[i];
      words[i | bit] = upper ? words[i | bit] : got;
    }
  }
}

// The lane's first or second row, times `factor`. A depth of zero skips it.
template <int kHalf, class T, int kCount>
__device__ __forceinline__ void store_row(const float (&sums)[kCount], float factor, T* row,
                                          int depth) {
  const int own = threadIdx.x % 4 * 8;
#pragma unroll
  for (int first = 0; first < kCount; first += 16) {
    uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* pair = &sums[first + 4 * i + 2 * kHalf];
      words[i] = pack_pair<T>(pair[0] * factor, pair[1] * factor);
    }
    transpose_in_row(words);
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %5, 0;\n"
        "@p st.global.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"l"(row + own + 2 * first),
        "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]),
        "r"(int{2 * first < depth - own}));
  }
}

// Both rows, the first of which starts at `offset` and has `rows_left` from it on.
template <class T, int kCount>
__device__ __forceinline__ void store_rows(const float (&sums)[kCount], float2 factors,
                                           const Heads& target, int64_t offset, int rows_left,
                                           int depth) {
  T* row = static_cast<T*>(target.data) + offset;
  store_row<0>(sums, factors.x, row, rows_left > 0 ? depth : 0);
  store_row<1>(sums, factors.y, row + 8 * target.row_stride, rows_left > 8 ? depth : 0);
}

}  // namespace hpc::attention
