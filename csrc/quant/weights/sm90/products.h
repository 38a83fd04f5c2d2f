// The Hopper kernels, which decode the weight in registers as wgmma's 64-row factor.
#pragma once

#include "quant/weights/params.h"

namespace hpc::quant::weights {

// Filled from `Flow` in hpc_ops/quant/routes/weights/streamed.py.
struct Flow {
  int weight_stages, x_stages;
  int prefetched;  // The stages of the weight that L2 is asked for while the prior kernel ends.
  int notice;      // How many units before its end a block admits the next kernel.
  int ordered;     // The first steps, for which one thread loads both factors in the order of use.
  bool evicts;     // Whether the weight is read about once, and should be the first to leave L2.
};

struct StreamedParams {
  Product product;
  Split split;  // With 1, 2 or 4 turns.
  // The parts of a unit whose sums are scaled, 1 or 4, or else 0 to scale the weights.
  int scaled_parts;
  Flow flow;
};

// A persistent grid works through tiles of tokens (M) by 128 rows (N).
struct TiledParams {
  Product product;
  Tiling tiling;  // Its stages are the tokens', and a step is a line of the weight.
  float* partials;
};

// Each is compiled once for each type, in the file of their names.
template <class T>
void streamed_product(const Context& context, const StreamedParams& params);
template <class T>
void tiled_product(const Context& context, const TiledParams& params);

}  // namespace hpc::quant::weights
