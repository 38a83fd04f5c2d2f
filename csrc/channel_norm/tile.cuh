// How a launch is cut into blocks: each takes one part of some adjacent channels of one sample.
#pragma once

#include <algorithm>
#include <numeric>

#include "channel_norm/channel_norm.h"
#include "core/launch.cuh"
#include "core/rows.h"
#include "device/pack.cuh"

namespace hpc::channel_norm {

constexpr int kMaxThreads = 512;

// A fused launch does both. A split one measures, merges in a small kernel, and then applies.
struct Stages {
  bool measures, applies;
};

// What follows from the view and the tiling, worked out once on the host.
struct Grid {
  int tiles;
  int sample_groups;
  int64_t groups;
  float element_share;  // One over a group's elements.
  float bessel;         // From its biased variance to the unbiased one.
  int64_t run_stride;
  int leap;  // A thread's step along its lane, in packs.
  // For `RunWalk`.
  int run_packs;       // The most aligned packs that one run of a channel touches.
  int run_slack;       // The elements that those have beyond the width.
  int64_t gap_bytes;   // From their end to the channel's next run.
  int leap_packs;      // What is left of a leap after whole runs.
  int64_t leap_bytes;  // A leap, if that rest stays within a run.

  explicit Grid(const Norm& norm) {
    const View& view = norm.view;
    const int64_t bytes = norm.dtype == DType::kFp32 ? 4 : 2, pack = 16 / bytes;
    tiles = ceil_div(view.channels, norm.tiling.channels);
    sample_groups = view.channels / view.group;
    groups = view.samples * sample_groups;
    const double elements = view.runs * view.group * view.width;
    element_share = 1 / elements;
    bessel = elements / std::max(elements - 1, 1.0);
    run_stride = view.channels * view.width;
    run_packs = ceil_div(view.width + pack - std::gcd(view.width, pack), pack);
    run_slack = run_packs * pack - view.width;
    gap_bytes = (run_stride - run_packs * pack) * bytes;
    leap = norm.tiling.parts * norm.tiling.depth;
    leap_packs = leap % run_packs;
    leap_bytes = (leap / run_packs * run_stride + leap_packs * pack) * bytes;
  }

  LaunchShape shape(const Norm& norm, bool clustered) const {
    const Tiling& tiling = norm.tiling;
    return {norm.view.samples * tiles * tiling.parts,
            ceil_div(tiling.lanes * tiling.depth, kWarpSize) * kWarpSize, norm.shared_bytes,
            clustered ? tiling.parts : 1};
  }
};

struct Tile {
  int sample, part;
  int first_channel, channels;
  int first_group, groups;  // Of the sample: those that the channels belong to.

  // A launch that only applies goes backwards, to start with what the last one left in L2.
  __device__ __forceinline__ Tile(const Norm& norm, const Grid& grid, Stages stages) {
    const unsigned block = stages.measures ? blockIdx.x : gridDim.x - 1 - blockIdx.x;
    const unsigned whole = block / norm.tiling.parts, group = norm.view.group;
    part = block - whole * norm.tiling.parts;
    sample = whole / grid.tiles;
    first_channel = (whole - sample * grid.tiles) * norm.tiling.channels;
    channels = min(norm.tiling.channels, norm.view.channels - first_channel);
    first_group = first_channel / group;
    groups = (first_channel + channels - 1) / group - first_group + 1;
  }

  __device__ __forceinline__ int64_t start_of(const View& view, int run, int channel) const {
    return ((sample * view.runs + run) * view.channels + first_channel + channel) * view.width;
  }

  // Among the groups of all samples.
  __device__ __forceinline__ int64_t group_index(const Grid& grid, int group) const {
    return int64_t{sample} * grid.sample_groups + first_group + group;
  }
};

// The sums that blocks leave in the workspace are laid out as [samples, parts, channels].
__device__ __forceinline__ int64_t partial_index(const Norm& norm, int64_t sample, int64_t part,
                                                 int channel) {
  return (sample * norm.tiling.parts + part) * norm.view.channels + channel;
}

// Calls `body(channel, index)` for one of the `group * parts` partial sums of a group.
template <class Body>
__device__ __forceinline__ auto with_partial(const Norm& norm, const Grid& grid, unsigned group,
                                             unsigned cell, Body body) {
  const unsigned sample = group / grid.sample_groups, size = norm.view.group, part = cell / size;
  const int channel = (group - sample * grid.sample_groups) * size + cell - part * size;
  return body(channel, partial_index(norm, sample, part, channel));
}

// Loads the aligned word around the value, whatever its dtype: with no branch between them,
// several reads wait for memory together.
__device__ __forceinline__ float read(const Vector& vector, int index, float if_absent = 0.0f) {
  const bool wide = vector.dtype == DType::kFp32;
  const uintptr_t address = reinterpret_cast<uintptr_t>(vector.data) + index * (wide ? 4ull : 2ull);
  uint32_t word = 0;
  asm volatile(
      "{ .reg .pred present; setp.ne.u64 present, %1, 0; @present ld.global.u32 %0, [%2]; }"
      : "+r"(word)
      : "l"(vector.data), "l"(address & ~uintptr_t{3}));
  const uint32_t half = address & 2 ? word >> 16 : word;
  const float narrow =
      vector.dtype == DType::kBf16 ? unpack_pair<bf16>(half).x : unpack_pair<fp16>(half).x;
  return vector.data == nullptr ? if_absent : wide ? __uint_as_float(word) : narrow;
}

__device__ __forceinline__ void write(const Vector& vector, int index, float value) {
  if (vector.data == nullptr) return;
  if (vector.dtype == DType::kFp32) static_cast<float*>(vector.data)[index] = value;
  if (vector.dtype == DType::kBf16) static_cast<bf16*>(vector.data)[index] = bf16(value);
  if (vector.dtype == DType::kFp16) static_cast<fp16*>(vector.data)[index] = fp16(value);
}

}  // namespace hpc::channel_norm
