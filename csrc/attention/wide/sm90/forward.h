// Attention's forward pass in fp32 on Hopper. A first kernel cuts q, k and v into three bf16 parts,
// which lie side by side in each row. To the copy engine they are heads of three times the depth.
#pragma once

#include "attention/sm90/query_tiling.h"

namespace hpc::attention::wide {

// Filled by `_room_for_parts` in hpc_ops/attention/routes/wide/hopper.py.
struct Parts {
  Heads heads;  // Dense. Where the source repeats, so do they.
  int batch, count, rows;
};

struct HopperParams {
  AttentionCall call;
  PieceEntry* pieces;
  sm90::QueryTiling tiling;
  Parts q, k, v;
};

void split_heads(const Context& context, const HopperParams& params);
void forward_on_hopper(const Context& context, const HopperParams& params);

}  // namespace hpc::attention::wide
