// Weights into a kernel's own order, and a kernel's partial weight gradients back out of it.
// The structs are filled from their namesakes in hpc_ops/conv/repacking.py.
#pragma once

#include <cstdint>

#include "core/context.h"
#include "core/dtype.h"

namespace hpc::conv {

constexpr int kAxes = 5;

// One dimension of the kernel's dense array.
struct Axis {
  int size;
  int64_t stride;  // In torch's tensor.
  int padded;      // Padding reads as zeros, and is not written back.
};

struct Axes {
  Axis at[kAxes];  // Outermost first.
};

struct Repack {
  Axes axes;
  int64_t offset;
  int itemsize;
  int64_t elements;
};

struct RepackParams {
  const void* source;
  void* target;
  Repack repack;
};

void repack(const Context& context, const RepackParams& params);

struct PartialSum {
  Axes axes;
  int parts;
  DType dtype;
  int elements, bias_elements;  // A part holds the axes' elements, and then those for the bias.
};

struct SumPartialsParams {
  const float* partials;
  void* out;
  void* bias;  // May be null.
  PartialSum sum;
};

// Adds the parts in a fixed order, and rounds once.
void sum_partials(const Context& context, const SumPartialsParams& params);

}  // namespace hpc::conv
