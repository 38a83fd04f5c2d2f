// What Python tells every product of 16-bit tokens, [M, K], and a quantized weight, [N, K].
#pragma once

#include "core/context.h"
#include "core/dtype.h"
#include "core/rows.h"
#include "gemm/thin/params.h"
#include "quant/convert/coded.h"
#include "quant/output.h"

namespace hpc::quant::weights {

using convert::Format;

// A run of K lies under one scale. A warp multiplies four runs, a unit, at a time.
constexpr int kRunDepth = 32, kUnitRuns = 4, kUnitDepth = kUnitRuns * kRunDepth;
constexpr int kWarpRows = 16;

// Filled from `Shape` in hpc_ops/quant/routes/weights/launches.py. Rows are aligned to 16 bytes.
struct Shape {
  ProductSize size;
  DType dtype;
  Format format;
  int64_t x_stride, weight_stride;
  int block_rows, block_depth;  // Under one scale. The depth is whole runs, or all of K.
};

struct Product {
  const void *x, *weight;
  const float* scales;
  const int8_t* zero_points;  // May be null.
  Output output;
  Shape shape;
};

// Filled from `Split` in the same file. A block sums a range of K for one tile.
struct Split {
  thin::Cut cut;  // Neither swapped nor in parts.
  int turns;      // The teams of warps that share a block's range.
};

struct DirectParams {
  Product product;
  Split split;
};

// On any card.
void direct_product(const Context& context, const DirectParams& params);

}  // namespace hpc::quant::weights
