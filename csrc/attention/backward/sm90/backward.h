// Attention's backward pass in bf16 or fp16 on Hopper.
//
// One kernel holds keys and streams queries, for the gradients of k and v. It can add up that of q
// as well, by atomic sums: five products in all. Or else a second kernel, which holds queries,
// does: seven products, and results that repeat.
#pragma once

#include "attention/row_passes.h"
#include "attention/sm90/query_tiling.h"

namespace hpc::attention::sm90 {

// The second kernel then runs first. At the greatest depth it has no room for the output.
constexpr bool queries_find_deltas(int depth) { return depth <= 128; }

// Filled from `KeyTiling` in hpc_ops/attention/routes/backward.py.
struct KeyTiling {
  int depth;
  bool general;
  // A key's queries are shared out among this many blocks, by head and by row. The gradients of k
  // and v then have a head for each.
  int head_parts, row_parts;
  Dealing dealing;
};

struct BackwardParams {
  BackwardCall call;  // With `deltas`.
  PieceEntry* pieces;
  QuerySums sums;  // Null if the second kernel runs.
  KeyTiling keys;
  QueryTiling queries;
};

// Compiled once for each type and depth, in a file of that name.
template <class T, int kDepth>
void backward_at(const Context& context, const BackwardParams& params);

}  // namespace hpc::attention::sm90
