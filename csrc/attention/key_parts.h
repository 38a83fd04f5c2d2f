// Adds up the gradients of k and v where several blocks have shared a key's queries.
#pragma once

#include "attention/params.h"
#include "core/context.h"

namespace hpc::attention {

struct PartedHeads {
  Heads parts, whole;  // The first has each head's parts as consecutive heads.
  int depth;
};

struct KeyPartsParams {
  PartedHeads k, v;
  int batch, heads, keys, parts;
  DType dtype;
};

void sum_key_parts(const Context& context, const KeyPartsParams& params);

}  // namespace hpc::attention
