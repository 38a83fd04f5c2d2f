// fp32 products on bf16 tensor cores, at fp32 accuracy over the whole range. A kernel does this:
//
// 1. It cuts each value of both factors into three parts, with `split_pair`.
// 2. For a short run of K (16 to 64) it adds the six `split_term`s, in order, into a fresh
//    accumulator, and then adds that to its total with an ordinary addition. Tensor cores truncate,
//    so a long sum left to them would drift.
// 3. It passes the total through `unscaled`.
// 4. It passes any fragment that may hold a sum that is not finite through `mended`.
//
// Values are scaled up before they are cut, so no part of a subnormal is lost, and no product that
// matters underflows. All trouble is thereby moved to where it shows: inf, NaN, a value from 2^105
// and a sum from 2^82 each leave a sum that is not finite.
#pragma once

#include "device/pack.cuh"

namespace hpc {

constexpr int kSplitParts = 3, kSplitTerms = 6;
constexpr float kSplitScale = 0x1p23f;

// Pairs of bf16, from the high part to the low one. They add up to the scaled values exactly.
struct SplitPair {
  uint32_t parts[kSplitParts];
};

// Without the scale, a value under 2^-110 loses low bits, and one that bf16 cannot hold gives NaN.
__device__ __forceinline__ SplitPair split_pair(float first, float second,
                                                float scale = kSplitScale) {
  SplitPair pair;
  float2 rest = {first * scale, second * scale};
#pragma unroll
  for (uint32_t& part : pair.parts) {
    part = pack_pair<bf16>(rest.x, rest.y);
    const float2 taken = unpack_pair<bf16>(part);
    rest = {rest.x - taken.x, rest.y - taken.y};
  }
  return pair;
}

// Which part of each factor a term multiplies.
struct SplitTerm {
  int a, b;
};

// Smallest first, so that only the last is truncated at the sum's own size. The three terms left
// out come to less than one rounding of the product.
__host__ __device__ constexpr SplitTerm split_term(int index) {
  constexpr SplitTerm kTerms[kSplitTerms] = {{2, 0}, {0, 2}, {1, 1}, {1, 0}, {0, 1}, {0, 0}};
  return kTerms[index];
}

__device__ __forceinline__ float unscaled(float total) {
  return total * (1 / (kSplitScale * kSplitScale));
}

// One matrix of a factor, as [rows, K].
struct StridedFactor {
  const float* data;
  int64_t row_stride, depth_stride;
  int rows;

  // Rows past the edge repeat the last one.
  __device__ __forceinline__ const float* row(int index) const {
    return data + min(index, rows - 1) * row_stride;
  }
};

// For a whole warp: the 16 x 8 sums of a @ b.T at (row, column) over K in [begin, end), in fp64 and
// straight from memory. They are laid out as the tensor cores' accumulators are: lane l has the
// columns 2 * (l % 4) and the next one, in row l / 4 and then in row l / 4 + 8. Only
// the sums that have their bit set in `wanted` mean anything.
__device__ __forceinline__ float4 exact_fragment(const StridedFactor& a, const StridedFactor& b,
                                                 int row, int column, int begin, int end,
                                                 unsigned wanted = 0xf) {
  constexpr int kDepth = 4, kInFlight = 8;
  const int lane = threadIdx.x % kWarpSize;
  const float* lines[] = {a.row(row + lane / 4), a.row(row + lane / 4 + 8),
                          b.row(column + lane / 4)};
  double sums[4] = {};
#pragma unroll 1
  for (int first = begin; first < end; first += kDepth * kInFlight) {
    float values[kInFlight][3];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int k = first + i * kDepth + lane % kDepth;
#pragma unroll
      for (int j = 0; j < 3; ++j) {
        values[i][j] = k < end ? lines[j][k * (j < 2 ? a : b).depth_stride] : 0.0f;
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kInFlight; ++i) {
      asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
                   : "+d"(sums[i % 2 * 2]), "+d"(sums[i % 2 * 2 + 1])
                   : "d"(double{values[i / 2][i % 2]}), "d"(double{values[i / 2][2]}));
    }
    // NaN is final, and mostly comes in whole rows, which should not be slow as well.
#pragma unroll
    for (int i = 0; i < 4; ++i) wanted &= ~(isnan(sums[i]) << i);
    if (!__any_sync(kFullWarp, wanted)) break;
  }
  return make_float4(sums[0], sums[1], sums[2], sums[3]);
}

// For a whole warp: the fragment, with each sum that is not finite computed anew.
__device__ __forceinline__ float4 mended(const float4& sums, const StridedFactor& a,
                                         const StridedFactor& b, int row, int column, int begin,
                                         int end) {
  const int lane = threadIdx.x % kWarpSize;
  const float values[] = {sums.x, sums.y, sums.z, sums.w};
  unsigned wanted = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const bool inside =
        row + lane / 4 + i / 2 * 8 < a.rows && column + lane % 4 * 2 + i % 2 < b.rows;
    wanted |= (inside && !isfinite(values[i])) << i;
  }
  if (!__any_sync(kFullWarp, wanted)) return sums;
  const float4 exact = exact_fragment(a, b, row, column, begin, end, wanted);
  return {wanted & 1 ? exact.x : sums.x, wanted & 2 ? exact.y : sums.y,
          wanted & 4 ? exact.z : sums.z, wanted & 8 ? exact.w : sums.w};
}

}  // namespace hpc
