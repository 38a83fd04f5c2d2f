// What Python tells every convolution kernel: the sizes, and what follows the sum.
#pragma once

#include "core/activation.h"

namespace hpc::conv {

// Filled from `Geometry` in hpc_ops/conv/geometry.py.
//
// y[n, k, p, q] sums weight[k, c, r, s] * x[n, first channel of k's group + c, h, w], where
// h = p * stride_h + r * dilation_h - pad_h, and w likewise. Outside the image x is zero.
struct Geometry {
  int batch, channels, height, width;
  int filters, out_height, out_width;
  int kernel_h, kernel_w;
  int stride_h, stride_w;
  int pad_h, pad_w;  // Before the image. The output's size implies the padding after it.
  int dilation_h, dilation_w;
  int groups;
};

// y = activation(kept = sum + bias[k] + residual). The pointers may be null; all are aligned to 16
// bytes, and `residual` and `kept` are laid out as y is.
struct Fusion {
  const void* bias;
  const void* residual;
  void* kept;
  Activation activation;
};

}  // namespace hpc::conv
