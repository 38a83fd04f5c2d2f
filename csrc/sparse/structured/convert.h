// Pruning, and the moves between dense matrices and compressed ones.
#pragma once

#include "core/context.h"
#include "gemm/thin/params.h"
#include "quant/output.h"

namespace hpc::sparse24 {

// In the order of `Move` in hpc_ops/sparse/structured/conversion.py.
enum class Move : int {
  kPrune,     // source -> target, keeping the largest of each group
  kCheck,     // source -> first_fault
  kCompress,  // source -> values and metadata, keeping likewise
  kGather,    // source and metadata -> values
  kExpand,    // values and metadata -> target
};

struct ConvertParams {
  thin::Strided source;
  void* target;  // Dense, and aligned to 16 bytes, as are the next two.
  void *values, *metadata;
  // Falls to the index of the first element of the first group that holds too much.
  unsigned long long* first_fault;
  int batch, rows, columns;
  quant::Type type;
  bool is_in_pairs;  // 1:2, or else 2:4.
  Move move;
};

void convert(const Context& context, const ConvertParams& params);
// From `source` to `target`, so that the transpose has the pattern too.
void prune_tiles(const Context& context, const ConvertParams& params);

}  // namespace hpc::sparse24
