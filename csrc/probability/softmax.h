#pragma once

#include "core/context.h"
#include "core/dtype.h"
#include "probability/layout.h"

namespace hpc::probability {

// Inputs come from `rows_in_phase`, with a row for each outer index. Outputs are dense.
struct SoftmaxParams {
  Rows x;
  void* out;
  void* workspace;
  DType dtype;   // Of `x`.
  bool widened;  // Whether `out` is fp32, whatever `x` is.
  bool log;
  Layout layout;
};

struct SoftmaxBackwardParams {
  Rows grad;
  Rows out;
  void* grad_x;
  void* workspace;
  DType dtype;   // Of `grad_x`.
  bool widened;  // Whether `grad` and `out` are fp32, whatever `grad_x` is.
  bool log;
  Layout layout;
};

void softmax_forward(const Context& context, const SoftmaxParams& params);
void softmax_backward(const Context& context, const SoftmaxBackwardParams& params);

}  // namespace hpc::probability
