// BatchNorm and GroupNorm, which are one computation on two views of a tensor.
#pragma once

#include <cstdint>

#include "core/activation.h"
#include "core/context.h"
#include "core/dtype.h"

namespace hpc::channel_norm {

// A dense tensor [samples, runs, channels, width]. Each `group` adjacent channels of a sample share
// a mean and a variance. Filled from hpc_ops/channel_norm/view.py.
struct View {
  int64_t samples, runs;
  int channels;
  int64_t width;
  int group;
};

// Filled from hpc_ops/channel_norm/tiling.py, which describes the fields.
struct Tiling {
  bool fused, by_columns;
  int channels, lanes, depth, fold, parts, ring;
};

// A value for each channel. `data` is null for an absent tensor.
struct Vector {
  void* data;
  DType dtype;
};

// What both passes take. Tensors of the input's size are dense, in one order, and 16-byte aligned.
struct Norm {
  const void* x;
  const void* residual;  // May be absent.
  Vector weight, bias;
  float* statistics;  // Every group's mean, then every group's biased variance.
  void* workspace;
  DType dtype;
  Activation activation;
  float eps;
  bool frozen;  // Whether the statistics are the running ones, and so do not depend on x.
  View view;
  Tiling tiling;
  int shared_bytes;
};

struct ForwardParams {
  Norm norm;
  void* out;
  Vector running_mean, running_var;  // Read if frozen, and otherwise updated.
  float momentum;
};

struct BackwardParams {
  Norm norm;
  const void* grad;
  void* grad_x;
  void* grad_residual;  // Present with the residual.
  Vector grad_weight, grad_bias;
};

void forward(const Context& context, const ForwardParams& params);
void backward(const Context& context, const BackwardParams& params);

}  // namespace hpc::channel_norm
