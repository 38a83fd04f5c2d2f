// How a launch spreads rows over threads. hpc_ops/reduction/tiling.py chooses it.
#pragma once

#include <cstdint>

#include "core/rows.h"

namespace hpc {

// How the blocks that share a row combine their statistics.
enum class Exchange : int { kNone, kCluster, kWorkspace };

struct RowTiling {
  int64_t rows;
  int64_t width;
  int parts;          // Blocks that share a row,
  int span;           // and the columns of each but the last: whole packs, if there are several.
  int threads;        // For one part of one row: a power of two up to a warp, or whole warps.
  int block_threads;  // A multiple of `threads`, and equal to it if there are several parts.
  int packs;          // The most that a thread holds.
  bool ragged;        // Whether rows may start or end inside a pack. If so, `threads` is over 1.
  Exchange exchange;

  int block_rows() const { return block_threads / threads; }

  // A team is `parts` blocks. This many cover all rows at once.
  int64_t teams() const { return ceil_div(rows, block_rows()); }
};

}  // namespace hpc
