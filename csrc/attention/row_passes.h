// The passes over the queries' rows before and after backward's products.
#pragma once

#include "attention/params.h"
#include "core/context.h"

namespace hpc::attention {

// fp32 sums for the queries' gradient, [rows as `lse` has them, width], or null. Within each 32
// columns they lie as the tensor cores hold them: [lane % 4][group of 8 columns][pair].
struct QuerySums {
  float* data;
  int width;
};

// Fills `call.deltas`, and zeroes the sums.
void open_rows(const Context& context, const BackwardCall& call, QuerySums sums);

// Scales and rounds the sums into `call.q_grad`, which has 16 bits.
void close_query_sums(const Context& context, const BackwardCall& call, QuerySums sums);

}  // namespace hpc::attention
