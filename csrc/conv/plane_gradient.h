// Takes a gradient back through an activation, and sums each channel of the result for the bias.
#pragma once

#include "core/activation.h"
#include "core/context.h"
#include "core/dtype.h"

namespace hpc::conv {

// The images are dense [batch, channels, plane], and aligned to 16 bytes.
struct PlaneGradientParams {
  const void* grad;
  const void* saved;  // Absent, with `through`, if there is no activation.
  void* through;
  void* sums;       // May be absent.
  float* partials;  // [parts, channels]; absent if there is only one part, or no sums.
  int batch, channels, plane;
  int pack;   // A power of two that divides the plane: at most 16 bytes' worth.
  int parts;  // The blocks that share a channel.
  DType dtype;
  Activation activation;
};

void plane_gradient(const Context& context, const PlaneGradientParams& params);

}  // namespace hpc::conv
