// How a launch is cut into blocks: each takes one part of some adjacent channels of one sample.
#pragma once

#include <numeric>

#include "channel_norm/channel_norm.h"
#include "core/launch.cuh"
#include "core/rows.h"
#include "device/pack.cuh"

namespace hpc::channel_norm {

constexpr int kMaxThreads = 512;

// Divides numbers under 2^31 with a multiplication.
struct Divisor {
  unsigned value, multiplier, shift = 0;

  explicit Divisor(unsigned divisor) : value(divisor) {
    while ((uint64_t{1} << shift) < divisor) ++shift;
    multiplier = (((uint64_t{1} << shift) - divisor) << 32) / divisor + 1;
  }

  __device__ __forceinline__ unsigned divide(unsigned number) const {
    return (__umulhi(number, multiplier) + number) >> shift;
  }
};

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
  int64_t run_stride;
  Divisor run_packs;  // The most aligned packs that one run of a channel touches.

  explicit Grid(const Norm& norm)
      : tiles(ceil_div(norm.view.channels, norm.tiling.channels)),
        sample_groups(norm.view.channels / norm.view.group),
        groups(norm.view.samples * sample_groups),
        group_size(norm.view.runs * norm.view.group * norm.view.width),
        run_stride(norm.view.channels * norm.view.width),
        run_packs(packs_touched(norm.view.width, norm.dtype == DType::kFp32 ? 4 : 8)) {}

  LaunchShape shape(const Norm& norm, bool clustered) const {
    const Tiling& tiling = norm.tiling;
    return {norm.view.samples * tiles * tiling.parts,
            ceil_div(tiling.lanes * tiling.depth, kWarpSize) * kWarpSize, norm.shared_bytes,
            clustered ? tiling.parts : 1};
  }

 private:
  static int64_t packs_touched(int64_t width, int64_t size) {
    return ceil_div(width + size - std::gcd(width, size), size);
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
