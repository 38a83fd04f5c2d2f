// Copies a batch of matrices so that target[column][row] = source[row][column].
#pragma once

#include "core/context.h"
#include "core/walk.h"

namespace hpc::elementwise {

// In the order of _KERNELS in hpc_ops/elementwise/tile_plans.py, which mirrors the plan too.
enum class TransposeAlgorithm : int { kNaive, kShared, kPadded, kRagged, kSwizzled };

// How the ragged kernel cuts one side of a tile into aligned packs.
struct Runs {
  int joined;  // Whether the lines follow each other in memory, and so make a single run.
  int packs;   // The most that a run touches.
  uint32_t packs_reciprocal;
};

// Strides are in elements. The target's rows are dense. Reciprocals are scaled by 2^32.
struct TransposePlan {
  int64_t batches;
  int64_t rows;
  int64_t columns;
  int64_t source_row_stride;
  int64_t source_column_stride;
  int64_t target_stride;
  Walk source_batches;
  Walk target_batches;
  TransposeAlgorithm algorithm;
  int item_bytes;
  int shared_bytes;
  int tile_batches;
  int tile_rows;
  int tile_columns;
  int tiles_down;
  int tiles_across;
  int across_first;  // Whether consecutive blocks read next to each other, or else write so.
  int threads;
  // The rest serves the ragged kernel.
  Runs source_runs;
  Runs target_runs;
  int pitch;  // Between rows in shared memory.
  int swizzle_shift;
  int rows_above;
  uint32_t rows_reciprocal;
  uint32_t area_reciprocal;
};
static_assert(sizeof(TransposePlan) == 504);

struct TransposeParams {
  const TransposePlan* plan;  // In host memory.
  void* target;
  const void* source;
};

void transpose(const Context& context, const TransposeParams& params);

}  // namespace hpc::elementwise
