// Batched a @ b.T on mma.sync, with a fused epilogue, for operands at any address and stride.
#pragma once

#include "core/context.h"
#include "gemm/thin/params.h"

namespace hpc::sm80 {

// Filled from `Split` in hpc_ops/gemm/routes/pipelined/splits.py.
struct Split {
  int tile;     // Its place in the type's list in tiles.cuh.
  int cluster;  // The blocks that add up their sums in shared memory.
  int parts;    // The clusters that share a tile. With several, a second kernel adds up their sums.
  int depth;    // Of a block's range of K: a multiple of the tile's.
};

struct PipelinedParams {
  Matrices a;  // [m, k]
  Matrices b;  // [n, k]
  thin::Output output;
  float* partials;  // As thin::sum_parts takes them.
  DType dtype;
  bool is_tf32;
  Split split;
};

// Compiled for each type of the factors, in the file of its name.
template <class T>
void pipelined_in(const Context& context, const PipelinedParams& params);

}  // namespace hpc::sm80
