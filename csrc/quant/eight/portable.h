// INT8 x INT8 on mma.sync, for every card from Ampere on.
#pragma once

#include "core/context.h"
#include "quant/eight/params.h"

namespace hpc::quant::eight {

struct PortableParams {
  Product product;
  int tile;  // Its place in the list in portable.cu.
};

void portable_product(const Context& context, const PortableParams& params);

}  // namespace hpc::quant::eight
