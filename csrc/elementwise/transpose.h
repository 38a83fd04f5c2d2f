// Copies a batch of matrices so that target[column][row] = source[row][column].
#pragma once

#include "core/context.h"
#include "core/walk.h"

namespace hpc::elementwise {

// In the order of ALGORITHMS in hpc_ops/elementwise/tile_plans.py, which mirrors the plan too.
enum class TransposeAlgorithm : int { kNaive, kShared, kPadded, kSwizzled };

// Strides are in elements. The target's rows are dense.
struct TransposePlan {
  int64_t batches;
  int64_t rows;
  int64_t columns;
  int64_t source_row_stride;
  int64_t source_column_stride;
  int64_t target_stride;
  TransposeAlgorithm algorithm;
  int item_bytes;
  int tile;  // The edge of a block's square, in elements.
  int band;  // Consecutive blocks go down this many tiles before they move across.
  Walk source_batches;
  Walk target_batches;
};
static_assert(sizeof(TransposePlan) == 416);

struct TransposeParams {
  const TransposePlan* plan;  // In host memory.
  void* target;
  const void* source;
};

void transpose(const Context& context, const TransposeParams& params);

}  // namespace hpc::elementwise
