// The Hopper kernels, which decode the weight in registers as wgmma's 64-row factor.
#pragma once

#include "quant/weights/params.h"

namespace hpc::quant::weights {

// Filled from `Flow` in hpc_ops/quant/routes/weights/streamed.py.
struct Flow {
  int weight_stages, x_stages;
  int prefetched;  // The stages of the weight that L2 is asked for while the prior kernel ends.
  int notice;      // How many units before its end a block admits the next kernel.
  bool evicts;     // Whether the weight is read about once, and should be the first to leave L2.
};

// A block sums a range of K for one tile, with `turns` teams of warpgroups.
struct StreamedParams {
  Product product;
  thin::Cut cut;
  int turns;         // A power of two.
  bool scales_sums;  // In place of the weights. The scales must not change within a unit.
  Flow flow;
};

// A persistent grid works through tiles of tokens (M) by 128 rows (N).
struct TiledParams {
  Product product;
  Tiling tiling;  // Its stages are the tokens'.
};

// Each is compiled once for each type, in the file of their names.
template <class T>
void streamed_product(const Context& context, const StreamedParams& params);
template <class T>
void tiled_product(const Context& context, const TiledParams& params);

}  // namespace hpc::quant::weights
