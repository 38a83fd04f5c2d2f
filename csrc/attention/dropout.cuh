// Dropout's choices, as a function of the place alone, so that backward can draw them again.
#pragma once

#include "attention/params.h"
#include "core/rows.h"
#include "device/philox.cuh"

namespace hpc::attention {

// A warp draws a square of 16 x 16 weights at once, as the tensor cores hold it. Each weight has 15
// random bits, and two are compared in one instruction, as the magnitudes of fp16 numbers.
class Dropout {
  static constexpr int kLevels = 1 << 15;
  // The fewest with which Philox passes BigCrush.
  static constexpr int kRounds = 7;

 public:
  explicit Dropout(const AttentionCall& call)
      : stream_(call.scoring.dropout.key),
        heads_(call.size.heads),
        rows_(ceil_div(call.size.queries, 16)),
        columns_(ceil_div(call.size.keys, 16)) {
    // The highest levels are NaN and cannot be a bound, so a high rate keeps the lowest ones.
    const int threshold = call.scoring.dropout.threshold;
    flips_ = threshold > kLevels / 2 ? ~0u : 0u;
    bounds_ = (flips_ ? kLevels - threshold : threshold) * 0x10001u;
  }

  __device__ __forceinline__ bool is_on() const { return bounds_ | flips_; }
  __device__ __forceinline__ Philox open() const { return stream_.open(); }

  // Of the lane's part of the square at (row, key), both multiples of 16.
  __device__ __forceinline__ uint64_t counter(int batch, int head, int row, int key) const {
    const uint64_t band = (uint64_t(batch) * heads_ + head) * rows_ + row / 16;
    return (band * columns_ + key / 16) * 32 + threadIdx.x % 32;
  }

  // What the counter gains from one square to the next, downward if kTransposed.
  template <bool kTransposed>
  __device__ __forceinline__ uint32_t stride() const {
    return 32 * (kTransposed ? columns_ : 1);
  }

  // Word w has the lane's values 2w and 2w + 1, and is all ones in the halves that are kept.
  template <bool kTransposed>
  __device__ __forceinline__ RandomWords<4> square(const Philox& philox, uint64_t counter) const {
    const RandomWords<4> random = philox.block<kRounds>(counter);
    RandomWords<4> kept;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint32_t word = random.words[kTransposed ? i / 2 + i % 2 * 2 : i];
      if (kTransposed) asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
      asm("{ .reg .b32 level; abs.f16x2 level, %0; set.geu.u32.f16x2 %0, level, %1; }"
          : "+r"(word)
          : "r"(bounds_));
      kept.words[i] = word ^ flips_;
    }
    return kept;
  }

 private:
  RandomStream stream_;
  uint32_t bounds_, flips_;
  int heads_, rows_, columns_;
};

}  // namespace hpc::attention
