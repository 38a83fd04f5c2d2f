// Thin products on any card, from factors of any alignment and strides, read straight to registers.
#pragma once

#include "core/context.h"
#include "gemm/thin/params.h"

namespace hpc::thin {

// Filled from `Team` in hpc_ops/gemm/routes/few_rows/direct.py: how a block shares out its piece.
// All three are powers of two.
struct Team {
  int warps;
  int depth_warps;  // Those that take turns along K. The others lie side by side along the rows.
  int depth_lanes;  // Likewise within a warp, in fp32.
};

// In 16 bits, the large factor is dense along K or along its rows.
struct VectorParams {
  Strided large, thin;
  Output output;
  float* partials;
  DType dtype;
  Cut cut;
  Team team;
  bool k_major;
};

void vector_product(const Context& context, const VectorParams& params);

// Each output is a dot product of its own. That rereads the factors, but has the least latency.
struct DotsParams {
  Strided x, weight;
  Output output;
  DType dtype;
  int lanes;    // The threads that share an output: a power of two.
  int threads;  // A multiple of that.
};

void dot_products(const Context& context, const DotsParams& params);

}  // namespace hpc::thin
