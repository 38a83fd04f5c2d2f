// activation(x @ gate.T) * (x @ up.T) in bf16 or fp16 on Hopper. Half of B's tile comes from each
// weight, so the thread that holds a gate also holds its up.
#pragma once

#include "core/context.h"
#include "core/dtype.h"
#include "gemm/gated/output.h"
#include "tile/params.h"

namespace hpc::sm90 {

struct GatedParams {
  Matrices x, gate, up;  // Row-major. Without `up`, its rows follow those of `gate`.
  GatedOutput output;
  DType dtype;
  ProductSize size;  // Of one of the two products. No side is zero.
  Tiling tiling;     // Of the output, so B's tile is twice as wide. Nothing is split.
};

void gated_linear(const Context& context, const GatedParams& params);

}  // namespace hpc::sm90
