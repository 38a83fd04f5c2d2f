// Copies a product's operands, of any strides and alignment, into lines of whole aligned packs.
#pragma once

#include <cstdint>

#include "core/context.h"

namespace hpc {

// Filled from `Lines` in hpc_ops/gemm/operands.py. Strides count elements.
struct Lines {
  int element_bytes;  // 1, 2 or 4.
  int length;
  int64_t step;  // Between a line's elements.
  int group_lines;
  int64_t stride;  // Between a group's lines.
  int groups;      // Zero for an absent copy.
  int64_t group_stride;
  int target_stride;  // Between all the target's lines, which are padded with zeros up to it.
};

struct Copy {
  const void* source;
  void* target;
  Lines lines;
};

struct RepackParams {
  Copy first, second, third;
};

void repack(const Context& context, const RepackParams& params);

}  // namespace hpc
