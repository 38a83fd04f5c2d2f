// Cuts packed sequences into pieces on the device, for a `Schedule`.
#pragma once

#include "attention/params.h"
#include "core/context.h"

namespace hpc::attention {

// Filled from `Dealing` in hpc_ops/attention/dealing.py.
struct Dealing {
  int hands;    // The blocks, or the clusters, of the grid.
  int section;  // In lanes.
};

// A piece is a run of queries or, for a kernel that holds keys and streams queries, of keys.
struct Cut {
  int length;
  bool of_keys;
};

// The table's first entry holds the number of pieces, which follow it, costliest first.
struct alignas(32) PieceEntry {
  int query_start, queries, key_start, keys, first;
};

// `table` has room for tokens / length + batch + 3 entries.
void list_pieces(const Context& context, const AttentionCall& call, Cut cut, PieceEntry* table);

}  // namespace hpc::attention
