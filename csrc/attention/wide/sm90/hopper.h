// Attention in fp32 on Hopper. A first kernel cuts each tensor into three bf16 parts, which lie
// side by side in each row. To the copy engine they are heads of three times the depth.
#pragma once

#include <array>

#include "attention/sm90/query_tiling.h"

namespace hpc::attention::wide {

// Filled by `_room_for_parts` in hpc_ops/attention/routes/wide/hopper.py.
struct Parts {
  Heads heads;  // Dense. Where the source has a stride of zero, so do they.
  int batch, count, rows;
  int copies;  // Of each of the source's heads.
};

struct Splitting {
  Heads source;
  Parts parts;
  int depth;
};

// Each part has `width` columns. A splitting may be empty.
void split_heads(const Context& context, int width, const std::array<Splitting, 4>& splittings);

struct HopperForwardParams {
  AttentionCall call;
  PieceEntry* pieces;
  sm90::QueryTiling tiling;
  Parts q, k, v;
};

// The parts of k and v, and their gradients, have a head for each of q's.
struct HopperBackwardParams {
  BackwardCall call;  // With `deltas`.
  PieceEntry* pieces;
  sm90::QueryTiling queries, keys;
  Parts q, k, v, grad;
};

void forward_on_hopper(const Context& context, const HopperForwardParams& params);
void backward_on_hopper(const Context& context, const HopperBackwardParams& params);

}  // namespace hpc::attention::wide
