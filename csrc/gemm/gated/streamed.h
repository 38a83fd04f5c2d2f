// Products of very few rows, gated or plain, in bf16 or fp16 on any card. Small blocks read the
// weights once, nearly in the order of their addresses, which is how memory is fastest.
#pragma once

#include "core/context.h"
#include "core/dtype.h"
#include "core/matrices.h"
#include "core/rows.h"
#include "gemm/gated/output.h"
#include "tile/groups.h"

namespace hpc {

// No size is zero. Every row is a whole number of aligned packs, and so is `n`.
struct StreamedParams {
  Rows x;
  const int* tokens;  // For each row, its row of x. Null for the same one.
  Groups groups;      // Each has its own weights. Without offsets, all rows are one group.
  // Row-major. Without `up`, its rows follow those of `weight`. With no activation there are none.
  Matrices weight, up;
  GatedOutput output;
  DType dtype;
  int n, k;
  int warps;
  // Whether the kernel before this one awaits its own predecessors, and writes nothing that this
  // one reads but x.
  bool only_x_is_new;
};

void streamed_product(const Context& context, const StreamedParams& params);

}  // namespace hpc
