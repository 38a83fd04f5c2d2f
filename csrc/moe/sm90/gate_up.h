// The experts' first product in bf16 or fp16 on Hopper: silu(gates) * ups for each row of the
// sorted slots, read straight from its token.
#pragma once

#include "core/matrices.h"
#include "gemm/gated/output.h"
#include "moe/dispatch.h"

namespace hpc::sm90 {

// Filled from `GateUpTiling` in hpc_ops/moe/experts.py.
struct GateUpTiling {
  int side;  // Of a tile of the output.
  int stages, blocks;
  bool reads_once;  // Whether most experts fit one tile, so that L2 need not keep their weights.
};

// No size is zero, and every row is a whole number of aligned packs.
struct GateUpParams {
  ExpertOrder order;
  const void* x;     // Dense.
  Matrices gate_up;  // Row-major.
  GatedOutput output;
  DType dtype;
  int inner, hidden;
  GateUpTiling tiling;
};

void moe_gate_up(const Context& context, const GateUpParams& params);

}  // namespace hpc::sm90
