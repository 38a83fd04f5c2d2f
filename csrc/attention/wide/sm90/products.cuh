// A warpgroup's products of split factors.
#pragma once

#include "attention/wide/sm90/kernel.cuh"

namespace hpc::attention::wide {

template <int kWidth, class Whole>
__device__ __forceinline__ Whole part_of(const Whole& operand, int index) {
  return operand.moved(slabs_of(kWidth) * Whole::kSlabBytes, index);
}

// Each slab has sums of its own. Truncated over a longer run, scores would drift.
template <int kWidth, int kCount>
using SlabScores = float[slabs_of(kWidth)][kCount];

// Starts own * partners^T. Swapping the terms gives transposed scores the same bits.
// With a single set of sums, it takes the whole width as one run.
template <int kWidth, bool kTransposed = false, int kSlabs, int kCount, class Own, class Partners>
__device__ __forceinline__ void start_scores(float (&slabs)[kSlabs][kCount], const Own& own,
                                             const Partners& partners) {
  const auto start = [&]<int kRun>(int slab) {
#pragma unroll
    for (int i = 0; i < kSplitTerms; ++i) {
      const auto [a, b] = split_term(i);
      start_product<bf16, kRun>(
          slabs[slab], part_of<kWidth>(own, kTransposed ? b : a).moved(Own::kSlabBytes, slab),
          part_of<kWidth>(partners, kTransposed ? a : b).moved(Partners::kSlabBytes, slab), i > 0);
    }
  };
#pragma unroll
  for (int slab = 0; slab < kSlabs - 1; ++slab) start.template operator()<kSlabColumns>(slab);
  start.template operator()<kWidth - (kSlabs - 1) * kSlabColumns>(kSlabs - 1);
}

// Once the products have been waited for.
template <int kSlabs, int kCount>
__device__ __forceinline__ void join_scores(float (&scores)[kCount],
                                            float (&slabs)[kSlabs][kCount]) {
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
    pin(slabs[slab]);
#pragma unroll
    for (int i = 0; i < kCount; ++i) scores[i] = slab ? scores[i] + slabs[slab][i] : slabs[0][i];
  }
}

struct NoMore {
  __device__ void operator()() const {}
};

// sums = sums * corrections + weights * rows, in a turn of its own. The rows are the ring's stage,
// which is then released. There are registers for kSlice columns of the product at a time.
// `once_cut` runs before those registers are taken.
template <int kSlice, int kSums, int kCount, class Rows, class OwnTurns, class OnceCut = NoMore>
__device__ __forceinline__ void add_rows(float (&sums)[kSums], const float (&weights)[kCount],
                                         const Rows& rows, Pipeline& ring, const OwnTurns& turns,
                                         float2 corrections = {1.0f, 1.0f}, OnceCut once_cut = {}) {
  HeldOperand<2 * kCount> parts[kSplitParts];
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) {
    const SplitPair pair = parts_of(weights[2 * i], weights[2 * i + 1]);
#pragma unroll
    for (int j = 0; j < kSplitParts; ++j) parts[j].words[i] = pair.parts[j];
  }
  const auto pin_parts = [&] { pin(parts[0].words), pin(parts[1].words), pin(parts[2].words); };
  pin_parts();
  once_cut();
  ring.await_full();
  turns.await();
#pragma unroll
  for (int first = 0; first < 2 * kSums; first += kSlice) {
    const Rows slice = rows.moved(Rows::kSlabBytes, first / kSlabColumns);
    const bool is_last = first + kSlice == 2 * kSums;
    float fresh[kSlice / 2];
#pragma unroll
    for (int i = 0; i < kSplitTerms; ++i) {
      const auto [a, b] = split_term(i);
      start_product<bf16, 2 * kCount>(fresh, parts[a], part_of<2 * kSums>(slice, b), i > 0);
    }
    if (is_last) turns.pass();
    cute::warpgroup_wait<0>();
    pin(fresh);
    pin_parts();
    if (is_last) release(ring);
#pragma unroll
    for (int i = 0; i < kSlice / 2; ++i) {
      float& sum = sums[first / 2 + i];
      sum = fmaf(sum, half_of(i) ? corrections.y : corrections.x, fresh[i]);
      cute::warpgroup_fence_operand(sum);
    }
  }
}

}  // namespace hpc::attention::wide
