// The first steps of the optimisation ladder, which docs/optimisation.md walks.
#pragma once

#include <cstdint>

#include "core/activation.h"
#include "core/context.h"
#include "core/dtype.h"
#include "tile/params.h"

namespace hpc::ladder {

// In the order of STEPS in hpc_ops/gemm/routes/ladder.py.
enum class Step : int { kNaive, kCoalesced, kTiled, kDoubleBuffer, kRegisterTiled, kWmma, kMma };

// A batch of matrices at any strides, which count elements. `data` is null for an absent tensor.
struct Strided {
  const void* data;
  int64_t batch_stride, row_stride, column_stride;
};

// out = activation(kept = alpha * a @ b.T + bias + beta * residual), all in one dtype.
struct Params {
  Strided a;  // [m, k]
  Strided b;  // [n, k]
  Strided bias, residual;
  void* out;   // Dense,
  void* kept;  // as is this, which may be absent.
  float alpha, beta;
  Activation activation;
  DType dtype;
  ProductSize size;  // No side is zero.
  Step step;
};

void gemm(const Context& context, const Params& params);

}  // namespace hpc::ladder
