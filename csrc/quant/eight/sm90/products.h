// The products of two 8-bit factors on Hopper.
#pragma once

#include "core/context.h"
#include "gemm/few_rows/sm90/few_rows.h"
#include "quant/eight/params.h"

namespace hpc::quant::eight {

// FP8 tensor cores keep only about 13 bits of a sum. So, unless it is to be fast, each step's sum
// is promoted: added to one in fp32 registers.
enum class Summing { kInteger, kPromoted, kFast };

struct TilesParams {
  Product product;
  float* scale_table;  // Scratch for a `ScaleTable`, or null.
  Tiling tiling;       // With no split.
  int buffers;         // Of each warp, for the output: 1, 2 or 4.
  bool is_fast;
};

// Compiled once for each way to sum.
template <Summing kSumming>
void tiles_in(const Context& context, const TilesParams& params);

struct FewRowsParams {
  Product product;
  thin::Cut cut;  // Not swapped, in one part, and with tile rows in multiples of 8 up to 128.
  thin::Flow flow;
};

void few_rows_product(const Context& context, const FewRowsParams& params);

}  // namespace hpc::quant::eight
