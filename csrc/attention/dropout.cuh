// Dropout's choices, as a function of the place alone, so that backward can draw them again.
#pragma once

#include "attention/params.h"
#include "core/rows.h"
#include "device/philox.cuh"

namespace hpc::attention {

// A warp draws a square of 16 x 16 weights at once, as the tensor cores hold it.
class Dropout {
 public:
  explicit Dropout(const AttentionCall& call)
      : stream_(call.scoring.dropout.key),
        threshold_(call.scoring.dropout.threshold),
        heads_(call.size.heads),
        rows_(ceil_div(call.size.queries, 16)),
        columns_(ceil_div(call.size.keys, 16)) {}

  __device__ __forceinline__ bool is_on() const { return threshold_ > 0; }
  __device__ __forceinline__ Philox open() const { return stream_.open(); }

  // The square at (row, key), both multiples of 16. Word w covers the rows from 8 * (w % 2) and the
  // keys from 8 * (w / 2), two keys a lane. `movmatrix` transposes a word.
  __device__ __forceinline__ RandomWords<4> square(const Philox& philox, int batch, int head,
                                                   int row, int key) const {
    const uint64_t band = (uint64_t(batch) * heads_ + head) * rows_ + row / 16;
    return philox.block((band * columns_ + key / 16) * 32 + threadIdx.x % 32);
  }

  __device__ __forceinline__ bool keeps(uint32_t word, int half) const {
    return (half ? word >> 16 : word & 0xffff) >= threshold_;
  }

 private:
  RandomStream stream_;
  uint32_t threshold_;
  int heads_, rows_, columns_;
};

}  // namespace hpc::attention
