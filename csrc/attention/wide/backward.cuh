// What backward's two kernels share. One holds keys and the other queries, so results repeat.
#pragma once

#include "attention/slopes.cuh"
#include "attention/wide/block.cuh"

namespace hpc::attention::wide {

// As `RowStatistics`, but with the logarithm as it was stored: scaling would round it again.
struct ExactStatistics {
  float lse, delta, peak;

  static __device__ __forceinline__ ExactStatistics load(const BackwardCall& call,
                                                         const Sequence& sequence, int head,
                                                         int row) {
    const AttentionCall& forward = call.forward;
    if (row >= sequence.queries) return {INFINITY, 0.0f, 0.0f};
    const int64_t index = sequence.statistic(forward.size, head, row);
    return {forward.lse[index], call.deltas[index], forward.peaks ? forward.peaks[index] : 0.0f};
  }

  // Forward may have rounded a huge score otherwise, which must not make the weight overflow.
  __device__ __forceinline__ float weight(float score) const {
    const float power = score - peak - (lse == -INFINITY ? INFINITY : lse);
    return fast_exp2(power > 0.0f ? 0.0f : power * kLog2E);
  }
};

// Calls `offer` with the blocks that backward is compiled in.
template <class Offer>
void offer_backward_blocks(Offer offer) {
  require(offer(Block<32, 4, 32, 2>(), Block<64, 4, 16, 2>(), Block<32, 4, 16, 2>(),
                Block<96, 8, 16, 2>(), Block<128, 8, 16, 2>(), Block<192, 8, 16, 2>(),
                Block<256, 8, 16, 2>()),
          "a configuration that was compiled");
}

}  // namespace hpc::attention::wide
