// What backward's two kernels share. One holds keys and the other queries, so results repeat.
#pragma once

#include "attention/wide/block.cuh"

namespace hpc::attention::wide {

// Calls `offer` with the blocks that backward is compiled in.
template <class Offer>
void offer_backward_blocks(Offer offer) {
  require(offer(Block<32, 4, 32, 2>(), Block<64, 4, 16, 2>(), Block<96, 8, 16, 2>(),
                Block<128, 8, 16, 2>(), Block<192, 8, 16, 2>(), Block<256, 8, 16, 2>()),
          "a configuration that was compiled");
}

}  // namespace hpc::attention::wide
