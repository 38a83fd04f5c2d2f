// The second level of a sum that several clusters share. It adds their parts in a fixed order.
#pragma once

#include "core/context.h"
#include "gemm/thin/params.h"

namespace hpc::thin {

constexpr int kQuad = 4;

// `partials` is [parts][batch][m][n rounded up to quads]. Does nothing for a single part.
void sum_parts(const Context& context, const float* partials, int parts, const Output& output,
               DType dtype);

}  // namespace hpc::thin
