// Attention in fp32 on any card, as six bf16 products for each one: see tile/fp32_split.cuh.
#pragma once

#include "attention/schedule.h"

namespace hpc::attention::wide {

// Filled from `Tiling` in hpc_ops/attention/routes/wide/portable.py.
struct Tiling {
  int depth, warps, step;
  Dealing dealing;  // A block for each tile.
};

struct ForwardParams {
  AttentionCall call;
  PieceEntry* pieces;
  Tiling tiling;
};

// See statistics.cuh.
struct Refined {
  float *lse, *peaks;  // Room for backward's own statistics, laid out as forward's.
  bool mask_grad_is_fp64;
};

struct BackwardParams {
  BackwardCall call;  // With `deltas`.
  Refined refined;
  PieceEntry* pieces;
  Tiling queries, keys;
  // As in hpc_ops/attention/routes/key_parts.py.
  int head_parts, row_parts;
};

void forward(const Context& context, const ForwardParams& params);
void query_gradient(const Context& context, const BackwardParams& params);
void key_gradients(const Context& context, const BackwardParams& params);

}  // namespace hpc::attention::wide
