// Batched a @ b.T in bf16 or fp16 on Hopper, summed in fp32, with a fused epilogue.
#pragma once

#include "core/context.h"
#include "core/dtype.h"
#include "tile/params.h"

namespace hpc::sm90 {

struct GemmParams {
  Matrices a;  // [m, k]
  Matrices b;  // [n, k]
  Epilogue epilogue;
  float* partials;  // The workspace of `SplitSums`, for all but the first part of each split tile.
  DType dtype;
  ProductSize size;  // No side is zero.
  Tiling tiling;
  int overlap;  // The columns that neighbouring tiles share: 0, or 8 for ragged rows.
};

// Compiled once for each type, in the file of its name.
template <class T>
void gemm_in(const Context& context, const GemmParams& params);

}  // namespace hpc::sm90
