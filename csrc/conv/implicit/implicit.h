// Implicit GEMM on mma.sync, for every geometry. All factors are channels-last, and each group's
// channels are padded to whole packs. The plans are filled in hpc_ops/conv/routes/portable/.
#pragma once

#include "conv/geometry.h"
#include "conv/repack.h"

namespace hpc::conv::portable {

struct Choice {
  DType dtype;
  bool is_tf32;
  int tile;     // Its place in a list of tiles.cuh.
  int cluster;  // The blocks that share out a tile's depth, and add up their sums.
};

struct ImagePlan {
  Geometry geometry;
  Choice choice;
  bool is_gradient;     // Whether it goes from y to x.
  int source_channels;  // Of a group, padded.
  bool is_planar;       // Whether the output is NCHW.
  bool is_in_place;  // Whether a gradient gets the weight as it is, [K, R, S, C], C in whole packs.
};

// The forward pass or the input's gradient.
struct ImageParams {
  const void* source;
  const void* weight;  // [the output's channels, R, S, source_channels]
  void* out;
  Fusion fusion;
  ImagePlan plan;
};

struct WeightPlan {
  Geometry geometry;
  Choice choice;
  int channels, filters;  // Of a group, padded.
  int block_steps;        // Through the pixels.
  PartialSum sum;         // Of parts that are [K, R, S, channels].
};

struct WeightParams {
  const void* x;
  const void* y;
  void* out;
  float* partials;  // Absent if there is one part, and `out` is laid out as it is.
  WeightPlan plan;
};

// Compiled for each type of the factors, in the file of its name.
template <class T>
struct Passes {
  static void image(const Context& context, const ImageParams& params);
  static void weight(const Context& context, const WeightParams& params);
};

}  // namespace hpc::conv::portable
