// Attention in bf16 or fp16 for every card, with mma.sync and at most 99 KB of shared memory.
//
// A block has one tile. Backward is two kernels, one that holds keys and one that holds queries, so
// its results repeat.
#pragma once

#include "attention/schedule.h"

namespace hpc::attention::portable {

// A general kernel adds masks, dropout, a cap and any scale.
enum class Kind : int { kPlain, kDropping, kGeneral };

// Filled from `Tiling` in hpc_ops/attention/routes/portable.py.
struct Tiling {
  int depth;
  Kind kind;
  int held, step;  // The rows that a block holds, and those that it streams at a time.
  Dealing dealing;
};

struct ForwardParams {
  AttentionCall call;
  PieceEntry* pieces;
  Tiling tiling;
};

// A key's queries are shared out among this many blocks. The gradients of k and v have a head for
// each.
struct Parts {
  int of_heads, of_rows;
};

struct BackwardParams {
  BackwardCall call;  // With `deltas`.
  PieceEntry* pieces;
  Tiling queries, keys;
  Parts parts;
};

// Compiled once for each type and depth, in a file of that name.
template <class T, int kDepth>
struct Kernels {
  static void forward(const Context& context, const ForwardParams& params);
  static void backward(const Context& context, const BackwardParams& params);
};

}  // namespace hpc::attention::portable
