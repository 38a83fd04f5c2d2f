// What Python tells every product of two 8-bit factors: out = activation(x @ weight.T + bias).
#pragma once

#include <cstdint>

#include "core/matrices.h"
#include "quant/output.h"

namespace hpc::quant::eight {

// The depth of a step, which is also the width of a block of scales.
constexpr int kStepDepth = 128;

// Filled from `FactorLayout` in hpc_ops/quant/routes/eight/factors.py.
struct FactorLayout {
  Type type;
  int rows;
  int64_t stride;  // Between rows: a multiple of 16, as the address is.
  // A scale, and a zero point, is at (row >> row_shift) * scale_stride + step * step_stride.
  int row_shift, scale_stride, step_stride;
};

// [rows, K], standing for (data - zero point) * scale.
struct Factor {
  const void* data;
  const float* scales;
  const int8_t* zero_points;  // May be null.
  const int* row_sums;  // Of `data`, for the other's zero points, unless the kernel finds them.
  FactorLayout layout;

  Matrices matrices() const { return {data, {layout.stride, 0, true}}; }
};

// No side is zero.
struct Product {
  Factor x, weight;
  Output output;
  int depth;

  // Whether scales change along K. Those of both factors are then applied step by step.
  constexpr bool is_stepwise() const { return x.layout.step_stride | weight.layout.step_stride; }
  constexpr bool has_zero_points() const { return x.zero_points || weight.zero_points; }
  constexpr int m() const { return x.layout.rows; }
  constexpr int n() const { return weight.layout.rows; }
};

}  // namespace hpc::quant::eight
