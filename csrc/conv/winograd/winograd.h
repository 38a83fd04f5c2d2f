// Winograd's F(2x2, 3x3). Each 2 x 2 tile of the output comes from 4 x 4 of the input, by 16
// products where the definition has 36. These kernels stand before and after the products, which
// are a batch of dense ones: for each of the 16 points and each group, [tiles, channels] by
// [filters, channels]. All three are in fp32.
#pragma once

#include <cstdint>

#include "conv/geometry.h"
#include "core/context.h"
#include "core/dtype.h"

namespace hpc::conv {

// Filled from `FilterStrides` in hpc_ops/conv/routes/winograd.py.
struct FilterStrides {
  int64_t offset, group, filter, channel, row, column;
};

// Images are NHWC. Padding may be negative.
struct WinogradOperands {
  const void* x;
  const void* weight;
  Geometry geometry;
  FilterStrides strides;
  DType dtype;
};

struct WinogradSpreadParams {
  WinogradOperands operands;
  float* tiles;
  float* filters;
};

void winograd_spread(const Context& context, const WinogradSpreadParams& params);

struct WinogradFoldParams {
  WinogradOperands operands;
  const float* products;
  void* y;
  Fusion fusion;
};

void winograd_fold(const Context& context, const WinogradFoldParams& params);

}  // namespace hpc::conv
