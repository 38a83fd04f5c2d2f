// A warpgroup's products of split factors. Two groups take turns at the tensor cores: six products
// last long enough to hide the other group's arithmetic.
#pragma once

#include "attention/sm90/query_kernel.cuh"
#include "attention/wide/rows.cuh"
#include "attention/wide/sm90/hopper.h"

namespace hpc::attention::wide {

using namespace sm90;

template <int kWidth, class Whole>
__device__ __forceinline__ Whole part_of(const Whole& operand, int index) {
  return operand.moved(kWidth / kSlabColumns * Whole::kSlabBytes, index);
}

// Starts own * partners^T. Swapping the terms gives transposed scores the same bits.
template <int kWidth, bool kTransposed = false, int kCount, class Own, class Partners>
__device__ __forceinline__ void start_scores(float (&scores)[kCount], const Own& own,
                                             const Partners& partners) {
#pragma unroll
  for (int i = 0; i < kSplitTerms; ++i) {
    const auto [a, b] = split_term(i);
    start_product<bf16, kWidth>(scores, part_of<kWidth>(own, kTransposed ? b : a),
                                part_of<kWidth>(partners, kTransposed ? a : b), i > 0);
  }
}

// sums = sums * corrections + weights * rows, in a turn of its own. The rows are the ring's stage,
// which is then released.
template <int kSums, int kCount, class Rows>
__device__ __forceinline__ void add_rows(float (&sums)[kSums], const float (&weights)[kCount],
                                         const Rows& rows, Pipeline& ring, const Turns<2>& turns,
                                         float2 corrections = {1.0f, 1.0f}) {
  HeldOperand<2 * kCount> parts[kSplitParts];
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) {
    const SplitPair pair = parts_of(weights[2 * i], weights[2 * i + 1]);
#pragma unroll
    for (int j = 0; j < kSplitParts; ++j) parts[j].words[i] = pair.parts[j];
  }
  const auto pin_parts = [&] { pin(parts[0].words), pin(parts[1].words), pin(parts[2].words); };
  pin_parts();
  ring.await_full();
  turns.await();
  float fresh[kSums];
#pragma unroll
  for (int i = 0; i < kSplitTerms; ++i) {
    const auto [a, b] = split_term(i);
    start_product<bf16, 2 * kCount>(fresh, parts[a], part_of<2 * kSums>(rows, b), i > 0);
  }
  turns.pass();
  cute::warpgroup_wait<0>();
  pin(fresh);
  pin_parts();
  release(ring);
#pragma unroll
  for (int i = 0; i < kSums; ++i) {
    sums[i] = fmaf(sums[i], half_of(i) ? corrections.y : corrections.x, fresh[i]);
  }
  pin(sums);
}

}  // namespace hpc::attention::wide
