// A tensor seen as [outer, length, inner]. Each run along `length` is a sample: one distribution.
#pragma once

#include <cstdint>

#include "device/row_tiling.h"

namespace hpc::probability {

constexpr int kColumnVector = 4;
constexpr int kColumnBatch = 8;
constexpr int kMaxColumnThreads = 512;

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

// One of the two tilings is all zeros.
struct Layout {
  RowTiling rows;
  ColumnTiling columns;

  bool by_rows() const { return rows.rows > 0; }
  int parts() const { return by_rows() ? rows.parts : columns.parts; }
  int64_t samples() const { return by_rows() ? rows.rows : columns.outer * columns.inner; }
};

}  // namespace hpc::probability
