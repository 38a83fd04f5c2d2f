// LayerNorm (`centered`) and RMSNorm, with or without a residual sum before them.
#pragma once

#include "core/context.h"
#include "core/dtype.h"
#include "core/rows.h"
#include "device/row_tiling.h"

namespace hpc {

constexpr int kMaxStages = 3;

// Blocks that keep their columns and step through the rows, `teams * block_rows()` at a time.
// Unless one step covers all rows, that many rows must be a whole number of packs.
struct RowSweep {
  RowTiling tiling;
  int64_t teams;
  int64_t steps;
  int stages;  // Of the `RowRing`. With none, forward takes a single step.
};

struct NormForwardParams {
  Rows x;
  Rows residual;       // May be absent, and then so is `total`.
  const void* weight;  // Each may be absent, and starts on a 16-byte boundary.
  const void* bias;
  void* out;  // Dense, as `total` is.
  void* total;
  void* workspace;
  DType dtype;
  bool fp32_parameters;  // Or else they have `dtype`.
  bool centered;
  float eps;
  float per_column;  // 1 / width.
  RowSweep sweep;
  int shared_bytes;
};

struct ParameterGradient {
  void* data;  // May be absent.
  DType dtype;
};

struct NormBackwardParams {
  Rows x;  // What was normalised: the sum, if there was a residual.
  Rows grad;
  Rows grad_total;  // May be absent.
  const void* weight;
  void* grad_x;
  ParameterGradient grad_weight;
  ParameterGradient grad_bias;  // Absent unless `centered`.
  void* workspace;              // For the reducer.
  float* partials;              // [1 + centered, teams, width], unless both gradients are absent.
  DType dtype;
  bool fp32_parameters;
  bool centered;
  float eps;
  float per_column;  // 1 / width.
  RowSweep sweep;
  int shared_bytes;
};

void norm_forward(const Context& context, const NormForwardParams& params);
// For dense rows, with a thread for each.
void norm_forward_staged(const Context& context, const NormForwardParams& params);
void norm_backward(const Context& context, const NormBackwardParams& params);

}  // namespace hpc
