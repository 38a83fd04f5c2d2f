// The softmax between matrix products that store the scores, for calls that would leave the fused
// kernels' tiles, or the card, nearly empty. Sequences are not packed.
#pragma once

#include "attention/params.h"
#include "core/context.h"

namespace hpc::attention::wide {

// Filled from `Rows` in hpc_ops/attention/routes/wide/stored.py. There are under 2^31 scores.
struct StoredRows {
  int threads;  // For a row: a power of two.
  int pitch;    // Of the results' rows. The products' are dense.
};

struct StoredWeightsParams {
  AttentionCall call;
  StoredRows rows;
  const float* products;  // q @ k.mT
  float* weights;
};

struct StoredSlopesParams {
  BackwardCall call;
  StoredRows rows;
  const float *products, *grads;  // The second are grad @ v.mT.
  float *weights, *slopes;        // The second lack the scale.
};

void stored_weights(const Context& context, const StoredWeightsParams& params);
void stored_slopes(const Context& context, const StoredSlopesParams& params);

}  // namespace hpc::attention::wide
