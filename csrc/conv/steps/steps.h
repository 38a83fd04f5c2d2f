// The teaching steps. Their tensors are dense and NCHW.
#pragma once

#include "conv/geometry.h"
#include "core/context.h"
#include "core/dtype.h"

namespace hpc::conv::steps {

enum class Written : int { kY, kX, kWeight };

// One of the three tensors is computed from the other two.
struct NaiveParams {
  void *x, *weight, *y;
  Fusion fusion;
  Geometry geometry;
  Written written;
  DType dtype;
};

void naive(const Context& context, const NaiveParams& params);

struct UnfoldParams {
  const void* x;
  void* columns;  // [C, R, S, N, P, Q]
  Geometry geometry;
  DType dtype;
};

void unfold(const Context& context, const UnfoldParams& params);

}  // namespace hpc::conv::steps
