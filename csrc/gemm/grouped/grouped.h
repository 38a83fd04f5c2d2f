// Products of a [m, k] and b [n, k], as a @ b.T, in which one dimension is cut into groups.
#pragma once

#include "core/context.h"
#include "core/dtype.h"
#include "core/matrices.h"
#include "tile/groups.h"

namespace hpc {

// In the order of `Cut` in hpc_ops/gemm/grouped/forms.py.
enum class Cut : int {
  kRows,     // Each group of a's rows has its own b. The output is [m, n].
  kColumns,  // Likewise, but the output is its transpose, [n, m].
  kDepth,    // Each group along K has its own output, [groups, m, n].
};

// [groups, n], in the output's type. Absent if `data` is null, as it is for groups along K.
struct GroupBias {
  const void* data;
  int64_t group_stride, stride;
};

// No size is zero.
struct GroupedProduct {
  Matrices a, b;
  void* out;  // Dense, and aligned to 16 bytes.
  GroupBias bias;
  Groups groups;
  int m, n, k;
  Cut cut;
  DType dtype, out_dtype;
  bool is_tf32;
  bool fills_tail;  // Whether the rows past the last group become zeros, or stay as they are.
};

// Filled from `Tiling` in hpc_ops/gemm/grouped/planning.py.
struct GroupedTiling {
  int tile_m, tile_n;
  int cluster;  // Blocks that share one factor's loads.
  int stages;
  int clusters;     // The size of the grid, which is persistent on Hopper.
  int chunk_rows;   // Rows are loaded so many at a time, so that a short slice loads few.
  bool reads_once;  // Whether L2 should give up the groups' matrices first.
};

struct ListedTile {
  int group;        // Negative for a tile that does not exist.
  int row, column;  // Where it starts in a, and in b.
  int begin, end;   // Its part of the dimension that is cut.
};

struct GroupedParams {
  GroupedProduct product;
  GroupedTiling tiling;
  ListedTile* list;  // Optional, for the portable kernel: room for each block's tile.
};

// Each is compiled once for each type, in the file of its name.
namespace sm80 {
template <class T>
void grouped_in(const Context& context, const GroupedParams& params);
}

namespace sm90 {
template <class T>
void grouped_in(const Context& context, const GroupedParams& params);
}

}  // namespace hpc
