// A tensor seen as [outer, length, inner]. Each run along `length` is a sample: one distribution.
#pragma once

#include <cstdint>

#include "device/row_tiling.h"

namespace hpc::probability {

constexpr int kColumnVector = 4;
constexpr int kMaxColumnThreads = 512;
constexpr int kMaxStagedThreads = 512;

// hpc_ops/probability/plans.py chooses it.
struct ColumnTiling {
  int64_t outer;
  int64_t length;
  int64_t inner;
  int vector;    // Neighbouring columns that a thread takes: 1 or kColumnVector.
  int across;    // A block's threads, side by side
  int down;      // and along the columns. Both are powers of two.
  int parts;     // Blocks that share a column,
  int64_t span;  // and the elements of each but the last.
};

struct StagedTiling {
  int64_t rows;
  int width;
  int step;        // Elements for each access: 1 if `down` is, 2, or a pack of the widest operand.
  int across;      // A block's threads that take different rows: whole warps, a power of two.
  int down;        // Threads that share a row,
  int span;        // and the elements of each: whole steps.
  int block_rows;  // A multiple of `across`, and equal to it unless `down` is 1.
};

// All tilings but one are zeros.
struct Layout {
  RowTiling rows;
  StagedTiling staged;
  ColumnTiling columns;
  int ahead;  // If not zero, a row's threads ask L2 for the row that is this much later.

  int parts() const { return rows.parts + (staged.rows > 0) + columns.parts; }
  int64_t samples() const { return rows.rows + staged.rows + columns.outer * columns.inner; }
};

}  // namespace hpc::probability
