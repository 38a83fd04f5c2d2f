// Attention on Hopper for heads that fit shared memory whole: bf16 or fp16, to a depth of 64.
#pragma once

#include "attention/params.h"
#include "core/context.h"

namespace hpc::attention::sm90::whole_head {

// Filled from `WholeHeadLaunch` in hpc_ops/attention/routes/short.py.
struct Tiling {
  int width;  // No less than the queries and the keys.
  int blocks;
};

template <class Call>
struct Params {
  Call call;
  Tiling tiling;
};

void forward(const Context& context, const Params<AttentionCall>& params);
void backward(const Context& context, const Params<BackwardCall>& params);

}  // namespace hpc::attention::sm90::whole_head
