// Attention in fp32 on Hopper.
#pragma once

#include "attention/sm90/query_tiling.h"
#include "attention/wide/wide.h"

namespace hpc::attention::wide {

struct HopperForwardParams {
  AttentionCall call;
  PieceEntry* pieces;
  sm90::QueryTiling tiling;
};

// The gradients of k and v have a head for each of q's.
struct HopperBackwardParams {
  BackwardCall call;  // With `deltas`.
  Refined refined;
  PieceEntry* pieces;
  sm90::QueryTiling queries, keys;
};

void forward_on_hopper(const Context& context, const HopperForwardParams& params);
void backward_on_hopper(const Context& context, const HopperBackwardParams& params);

}  // namespace hpc::attention::wide
