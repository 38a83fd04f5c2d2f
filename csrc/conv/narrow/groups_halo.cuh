// Narrow groups in shared memory. A block has a slab of 64 channels. A warp has a band of 16 of
// those, which holds whole groups, and takes strips of 16 pixels in turn with the other team's.
#pragma once

#include "conv/narrow/tiles.cuh"

namespace hpc::conv::narrow {

constexpr int kSide = 3, kTaps = kSide * kSide;
constexpr int kSlab = 64, kBand = 16, kBands = kSlab / kBand, kTeams = kWarps / kBands;
constexpr int kStrip = 16, kPitch = pitch_of(kSlab), kPixelPacks = kSlab / kPackChannels;

struct GroupsHalo {
  Box tile, box;
  int strips;
  int row_gap;  // In bytes. A strip that runs over the end of a row goes on in the next banks.
  Spot steps;   // In bytes, between the first reads of neighbouring outputs.
  int taps[kTaps];
  int halo_bytes;

  GroupsHalo(const Geometry& g, const Tiling& t)
      : tile(t.images, t.rows, t.columns),
        box(t.images, span_of(t.rows, g.stride_h, kSide, g.dilation_h),
            span_of(t.columns, g.stride_w, kSide, g.dilation_w)),
        strips(ceil_div(tile.count(), kStrip)),
        row_gap((t.columns - box.columns.divisor) * kPackBytes & 127) {
    const int row = box.columns.divisor * kPitch + row_gap;
    steps = {box.rows.divisor * row, g.stride_h * row, g.stride_w * kPitch};
    halo_bytes = t.images * steps.image;
    for (int i = 0; i < kTaps; ++i) {
      taps[i] = i / kSide * g.dilation_h * row + i % kSide * g.dilation_w * kPitch;
    }
  }

  // A tile of y comes first, then the halo, a pack of zeros, and the address of each output's first
  // read.
  __host__ __device__ int start() const { return strips * kStrip * kPitch; }
  __host__ __device__ int zeros() const { return start() + halo_bytes; }
  __host__ __device__ int places() const { return zeros() + kPackBytes; }
  __host__ __device__ int bytes() const { return places() + 4 * strips * kStrip; }

  __device__ __forceinline__ int offset(const Spot& output) const {
    return output.image * steps.image + output.row * steps.row + output.column * steps.column;
  }
};

}  // namespace hpc::conv::narrow
