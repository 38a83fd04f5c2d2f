// Attention's forward pass in bf16 or fp16 on Hopper.
#pragma once

#include "attention/params.h"
#include "attention/schedule.h"
#include "core/context.h"

namespace hpc::attention::sm90 {

// Filled from `ForwardLaunch` in hpc_ops/attention/routes/forward.py.
struct ForwardParams {
  AttentionCall call;
  PieceEntry* pieces;
  int depth, rows, keys;  // Of a tile.
  bool general;
  int cluster;  // Heads of one group, which share their loads.
  Dealing dealing;
  int variant;
};

// Compiled once for each type and depth, in a file of that name.
template <class T, int kDepth>
void forward_at(const Context& context, const ForwardParams& params);

}  // namespace hpc::attention::sm90
