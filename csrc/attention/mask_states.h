// One pass over a mask, which finds the state of each of its blocks.
#pragma once

#include "attention/params.h"
#include "core/context.h"

namespace hpc::attention {

struct MaskStatesParams {
  Mask mask;
  int batch, heads, rows, keys;  // The mask's own.
};

void find_mask_states(const Context& context, const MaskStatesParams& params);

}  // namespace hpc::attention
