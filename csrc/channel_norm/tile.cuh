// How a launch is cut into blocks: each takes one part of some adjacent channels of one sample.
#pragma once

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
  float group_size;  // In elements.
  // For `RunWalk`.
  int64_t run_stride;
  int run_packs;          // The most aligned packs that one run of a channel touches,
  int run_slack;          // the elements that these have beyond the width,
  int64_t run_gap;        // and those from their end to the channel's next run.
  int leap;               // A thread's step in packs,
  int leap_packs;         // what is left of it after whole runs,
  int64_t leap_elements;  // and its length in memory if that rest stays within a run.

  explicit Grid(const Norm& norm) {
    const View& view = norm.view;
    const int64_t pack = norm.dtype == DType::kFp32 ? 4 : 8;
    tiles = ceil_div(view.channels, norm.tiling.channels);
    sample_groups = view.channels / view.group;
    groups = view.samples * sample_groups;
    group_size = view.runs * view.group * view.width;
    run_stride = view.channels * view.width;
    run_packs = ceil_div(view.width + pack - std::gcd(view.width, pack), pack);
    run_slack = run_packs * pack - view.width;
    run_gap = run_stride - run_packs * pack;
    leap = norm.tiling.parts * norm.tiling.depth;
    leap_packs = leap % run_packs;
    leap_elements = leap / run_packs * run_stride + leap_packs * pack;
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

// The sums that blocks leave in the workspace are laid out as [channels, samples, parts].
__device__ __forceinline__ int64_t partial_index(const Norm& norm, int channel, int sample,
                                                 int part) {
  return (channel * norm.view.samples + sample) * norm.tiling.parts + part;
}

// Calls `body(channel, index)` for one of the `group * parts` partial sums of a group.
template <class Body>
__device__ __forceinline__ auto with_partial(const Norm& norm, const Grid& grid, unsigned group,
                                             unsigned cell, Body body) {
  const unsigned sample = group / grid.sample_groups, member = cell / norm.tiling.parts;
  const int channel = (group - sample * grid.sample_groups) * norm.view.group + member;
  return body(channel, partial_index(norm, channel, sample, cell - member * norm.tiling.parts));
}

__device__ __forceinline__ float read(const Vector& vector, int index, float if_absent = 0.0f) {
  if (vector.data == nullptr) return if_absent;
  if (vector.dtype == DType::kFp32) return static_cast<const float*>(vector.data)[index];
  const uint32_t bits = static_cast<const uint16_t*>(vector.data)[index];
  return vector.dtype == DType::kBf16 ? unpack_pair<bf16>(bits).x : unpack_pair<fp16>(bits).x;
}

__device__ __forceinline__ void write(const Vector& vector, int index, float value) {
  if (vector.data == nullptr) return;
  if (vector.dtype == DType::kFp32) static_cast<float*>(vector.data)[index] = value;
  if (vector.dtype == DType::kBf16) static_cast<bf16*>(vector.data)[index] = bf16(value);
  if (vector.dtype == DType::kFp16) static_cast<fp16*>(vector.data)[index] = fp16(value);
}

}  // namespace hpc::channel_norm
