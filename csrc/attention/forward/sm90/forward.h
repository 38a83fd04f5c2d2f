// Attention's forward pass in bf16 or fp16 on Hopper.
#pragma once

#include "attention/sm90/query_tiling.h"

namespace hpc::attention::sm90 {

struct ForwardParams {
  AttentionCall call;
  PieceEntry* pieces;
  QueryTiling tiling;
};

// Compiled once for each type and depth, in a file of that name.
template <class T, int kDepth>
void forward_at(const Context& context, const ForwardParams& params);

}  // namespace hpc::attention::sm90
