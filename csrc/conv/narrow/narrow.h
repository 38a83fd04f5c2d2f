// 16-bit convolutions with too few channels in a group for an implicit GEMM. A block loads a tile's
// halo into shared memory once, and every tap reads it from there.
// The structs are filled from their namesakes in hpc_ops/conv/routes/narrow/tiling.py.
#pragma once

#include <cstdint>

#include "conv/geometry.h"
#include "conv/repack.h"

namespace hpc::conv::narrow {

struct WeightStrides {
  int64_t filter, channel, row, column;
};

// The grid has `slabs` x `workers` blocks. Each keeps to one slab of the weight, and takes every
// `workers`th tile.
struct Tiling {
  int images, rows, columns;
  int slabs, workers;
  int shared_bytes;
};

// One image has under 2^31 elements.
struct Layer {
  Geometry geometry;
  DType dtype;
  bool x_is_planar, y_is_planar;  // NCHW, and not NHWC.
  WeightStrides weight_strides;
  Tiling tiling;
};

// For the forward pass and the input's gradient.
struct ImageParams {
  const void* source;
  const void* weight;
  void* target;
  Fusion fusion;
  Layer layer;
};

struct WeightParams {
  const void* x;
  const void* y;
  float* partials;
  void* weight;
  void* bias;  // May be null.
  Layer layer;
  PartialSum sum;
};

// One group of at most four channels.
void stem_forward(const Context& context, const ImageParams& params);
void stem_input_gradient(const Context& context, const ImageParams& params);
void stem_weight_gradient(const Context& context, const WeightParams& params);

// 3 x 3 taps, and groups of as many filters as channels, a number that divides 16.
void groups_forward(const Context& context, const ImageParams& params);
void groups_input_gradient(const Context& context, const ImageParams& params);
void groups_weight_gradient(const Context& context, const WeightParams& params);

}  // namespace hpc::conv::narrow
