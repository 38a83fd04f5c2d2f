// A correlation on tensor cores. Along a row it is a product with a banded (Toeplitz) matrix, whose
// fragments are read straight from the filter's row; the filter's rows then add up.
#pragma once

#include "tile/sm80/instructions.cuh"

namespace hpc::conv::depthwise {

// Zeros before a table's first row. Before each other row, the end of the one above serves.
constexpr int kTableMargin = 24;

// sums[i][j] += table[r][s] * plane[i + r * dilation][j + s + shift], over `rows` rows r. The
// table's rows are 16 * `steps` apart, and end in at least 15 + `shift` zeros.
struct BandedProduct {
  uint32_t plane;
  int pitch;
  const uint16_t* table;
  int rows, dilation, shift, steps;
  bool is_tall;  // Whether there are 32 rows of sums, or else 16.

  // Each pair of blocks of sums has 16 columns. `steps` must be a multiple of kSteps.
  template <class T, int kPairs, int kSteps, int kBlocks>
  __device__ __forceinline__ void add_to(float (&sums)[2][kBlocks][4]) const {
    const int lane = threadIdx.x % kWarpSize;
    uint32_t row = plane + lane % 16 * pitch + lane / 16 * 16;
    const uint16_t* taps = table + lane % 4 * 2 - lane / 4 - shift - 8;
#pragma unroll 1
    for (int r = 0; r < rows; ++r, row += dilation * pitch) {
#pragma unroll 1
      for (int step = 0; step < steps; step += kSteps, taps += 16 * kSteps) {
        uint32_t band[2 * kSteps + 1];
#pragma unroll
        for (int i = 0; i <= 2 * kSteps; ++i)
          band[i] = __byte_perm(taps[8 * i], taps[8 * i + 1], 0x5410);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          if (half && !is_tall) break;
          sm80::Fragment values[kPairs + kSteps - 1];
#pragma unroll
          for (int i = 0; i < kPairs + kSteps - 1; ++i) {
            values[i] = sm80::load_matrices<false>(row + half * 16 * pitch + (step + i) * 32);
          }
#pragma unroll
          for (int i = 0; i < kSteps * kPairs; ++i) {
            const int s = i / kPairs, pair = i % kPairs;
            const sm80::Fragment& a = values[pair + s];
            sm80::multiply_add<T>(sums[half][2 * pair], a, band[2 * s + 1], band[2 * s + 2]);
            sm80::multiply_add<T>(sums[half][2 * pair + 1], a, band[2 * s], band[2 * s + 1]);
          }
        }
      }
    }
  }

  template <class T, int kBlocks>
  __device__ __forceinline__ void add_to(float (&sums)[2][kBlocks][4], int pairs,
                                         int group_steps) const {
    const auto with_pairs = [&]<int kPairs>() {
      group_steps == 2 ? add_to<T, kPairs, 2>(sums) : add_to<T, kPairs, 3>(sums);
    };
    if (pairs == 1) return with_pairs.template operator()<1>();
    if (pairs == 2 || kBlocks == 4) return with_pairs.template operator()<2>();
    with_pairs.template operator()<kBlocks / 2>();
  }
};

// Calls `visit(row, column, first, second)` for each two neighbouring sums of the thread.
template <int kBlocks, class Visit>
__device__ __forceinline__ void each_pair(const float (&sums)[2][kBlocks][4], Visit visit) {
  const int lane = threadIdx.x % kWarpSize;
#pragma unroll
  for (int i = 0; i < 4 * kBlocks; ++i) {
    const int eighth = i / kBlocks, block = i % kBlocks;
    const float* pair = sums[eighth / 2][block] + eighth % 2 * 2;
    visit(eighth * 8 + lane / 4, block * 8 + lane % 4 * 2, pair[0], pair[1]);
  }
}

}  // namespace hpc::conv::depthwise
