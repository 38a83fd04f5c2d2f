// Top-k along one dimension of a strided tensor.
#pragma once

#include <cstdint>

#include "core/context.h"
#include "core/dtype.h"

namespace hpc {

// The input as [outer, width, inner], with strides in elements. A slice runs along the width.
struct Slices {
  int64_t count;  // outer * inner
  int64_t inner;
  int64_t width;
  int64_t outer_stride;
  int64_t inner_stride;
  int64_t step;
};

struct TopK {
  const void* input;
  void* values;      // Contiguous [outer, k, inner].
  int64_t* indices;  // Likewise.
  DType dtype;
  Slices slices;
  int k;
  bool largest;
};

// Level 0 of a slice's tree is the slice; a node of a higher level is the best key of its children.
struct TreeShape {
  int levels;  // Above the slice.
  int log_fan_out;
  int64_t span;    // The width, plus room for the slice's distance from a 16-byte boundary.
  int64_t stride;  // Keys from one slice's tree to the next.
};

struct BlockTopKParams {
  TopK problem;
  bool sorted;
  uint32_t* trees;
  TreeShape shape;
  int threads;
  int keys_per_thread;
};

void topk_thread(const Context& context, const TopK& problem);
void topk_warp(const Context& context, const TopK& problem);
void topk_block(const Context& context, const BlockTopKParams& params);

}  // namespace hpc
