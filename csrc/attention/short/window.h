// Attention within windows of up to 64 queries and keys, in bf16 or fp16, on every card.
#pragma once

#include "attention/params.h"
#include "core/context.h"

namespace hpc::attention::window {

// Filled from `WindowLaunch` in hpc_ops/attention/routes/short.py.
struct Tiling {
  int depth;
  bool general;
  int slices;  // The blocks that share a head's batch.
};

template <class Call>
struct Params {
  Call call;
  Tiling tiling;
};

void forward(const Context& context, const Params<AttentionCall>& params);
void backward(const Context& context, const Params<BackwardCall>& params);

}  // namespace hpc::attention::window
