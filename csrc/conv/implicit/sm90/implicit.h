// Convolution on Hopper as a product whose pixel operand the copy engine gathers.
#pragma once

#include <vector>

#include "core/activation.h"
#include "core/context.h"
#include "core/dtype.h"
#include "core/images.h"

namespace hpc::sm90::conv {

// These structs are filled from hpc_ops/conv/routes/hopper.

// With kParts, operands are fp32 values that `rearrange` has cut into parts of bf16.
enum class Method : int { kBf16, kFp16, kParts, kTf32 };

// How an operand's channels lie in its lines.
struct Channels {
  int per_group;
  int group_stride, part_stride;
};

// The taps that reach every n-th output. Only the input gradient has more than one such phase.
struct Phase {
  int taps;
  int first_tap;     // In the filter.
  int first_offset;  // From the walk's position.
};

constexpr int kMaxPhases = 8;

struct TapAxis {
  Extent out;
  int tap_step, offset_step;
  std::vector<Phase> phases;
};

// Which taps read the same tile of pixels, each from a line of its own.
enum class Reuse : int { kNone, kRow, kAll };

struct GatherTiling {
  int pixels;                      // Of a warpgroup, which has 64 output channels.
  int channel_teams, pixel_teams;  // The warpgroups along each side. At most two in all.
  Reuse reuse;
  int box_pixels;  // A tile's, with the halo that its taps reach.
  int pixel_stages, filter_stages;
  bool keeps_filters;  // Whether the stages hold all of the filters that a block ever needs.
  int blocks;
  bool spreads_phases;  // Over blocks. Otherwise a block goes through all of a tile's phases.
  int splits;           // Along the sum. If there are several, all blocks must run at once.
  int lead_nanoseconds;
};

// out = activation(kept = sum + bias + residual). All but `out` may be absent.
struct GatherOutputs {
  void* out;
  void* kept;
  const void* bias;      // Dense.
  const void* residual;  // Laid out as `out` and `kept` are.
  Activation activation;
  bool is_packed;  // Whether each group's channels are whole, aligned packs.
};

struct GatherPlan {
  Method method;
  PixelWalk walk;
  Channels channels;  // Unless there is one group and one part, a multiple of 32 bytes.
  FilterLayout filters;
  bool filters_k_major;  // Whether their dense side is the summed one. It must be for fp32.
  TapAxis rows, columns;
  Extent out_channels;  // Of a group.
  int64_t out_image_stride;
  GatherTiling tiling;
};

// The forward pass or the input gradient: each output pixel gathers from pixels around it.
struct GatherParams {
  const void* pixels;
  const void* filters;
  GatherOutputs outputs;
  float* partials;  // The workspace of `SplitSums`.
  GatherPlan plan;
};

// A square is 64 x 64 of the gradient: output channels by input channels, for one tap. A strip is
// the squares of one warpgroup.
struct CorrelationTiling {
  int squares;                     // Of a strip.
  int channel_teams, strip_teams;  // The warpgroups along each side.
  bool reuses;                     // Whether a strip's squares are taps of one row, and one load.
  int box_pixels;
  int stages;
  int splits;  // Along the pixels.
  // Whether it runs beside the kernel before it. That must have awaited all of this one's inputs
  // before admitting it, and must touch none of its outputs or workspace.
  bool runs_beside;
};

struct KernelAxis {
  Extent taps;  // With the gradient's stride.
  int dilation;
};

struct CorrelationPlan {
  Method method;
  int parts;
  int groups;
  PixelWalk input_walk, grad_walk;  // They have the same grid.
  Channels input_channels, grad_channels;
  KernelAxis rows, columns;
  int64_t out_channel_stride, in_channel_stride;
  bool is_packed;  // Whether the gradient's input channels are aligned fours.
  CorrelationTiling tiling;
};

// For a pointwise convolution in 16 bits. Its input and the incoming gradient then trade places in
// the plan, so that every block has all of the latter's channels.
struct PassBackParams {
  const void* filters;
  void* input_grad;  // Dense.
  FilterLayout layout;
};

// The weight's gradient.
struct CorrelationParams {
  const void* input;
  const void* grad;
  void* out;
  float* partials;  // For each split, all warpgroups' sums. Unused without splits.
  CorrelationPlan plan;
  std::vector<PassBackParams> pass_back;  // One, if the input's gradient is wanted as well.
};

// Each method is compiled in the file of its name.
template <Method kMethod>
void gather_by(const Context& context, const GatherParams& params);

template <Method kMethod>
void correlate_by(const Context& context, const CorrelationParams& params);

}  // namespace hpc::sm90::conv
