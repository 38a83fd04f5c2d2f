// The stages of an 8-bit product, and the producers that fill them. A stage holds one step: the
// tile of A, whose rows go on wgmma's 64-row side, then that of B, whose rows are the sum's
// columns.
#pragma once

#include "quant/eight/terms.cuh"
#include "tile/sm90/mma.cuh"
#include "tile/sm90/pipeline.cuh"

namespace hpc::quant::eight {

using sm90::Pipeline, sm90::TileAddress;
using ByteSource = sm90::BasicTileSource<1>;

constexpr int kGroupWarps = 4, kWarpRows = 16, kGroupRows = kGroupWarps * kWarpRows;
constexpr int kMostRows = 2 * kGroupRows;
constexpr int kStripColumns = 64;

// Which scales come with each step: none, or one for each row and for each strip or column.
enum class StepScales { kNone, kStrips, kColumns };

// Those of a stage: the rows', then the columns', padded to whole packs.
constexpr int step_scale_floats(StepScales scales, int columns) {
  if (scales == StepScales::kNone) return 0;
  return kMostRows + (scales == StepScales::kColumns ? columns : 4);
}

struct Stages {
  char* tiles;
  int a_bytes, bytes;
  float* scales;
  int scale_floats;
};

// The arrivals that make a stage full: a thread for each factor, and the warp of the scales.
constexpr int full_arrivals(StepScales scales) {
  return 2 + (scales == StepScales::kNone ? 0 : kWarpSize);
}

// For one thread, with a `load` that `ByteSource::stream` gave.
template <class Load>
__device__ __forceinline__ void fill_tiles(Pipeline& ring, const Stages& stages, bool is_a,
                                           int bytes, int first_step, int steps, Load load) {
  char* first = stages.tiles + (is_a ? 0 : stages.a_bytes);
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ring.advance()) {
    load(first + ring.stage() * stages.bytes, ring.acquire(bytes),
         (first_step + step) * kStepDepth);
  }
}

// For a whole warp, which must call await_scales() before it exits.
template <StepScales kScales, int kColumns>
__device__ __forceinline__ void fill_scales(Pipeline& ring, const Stages& stages, const Factor& a,
                                            int row, const Factor& b, int column, int first_step,
                                            int steps) {
  constexpr int kSpacing = kScales == StepScales::kStrips ? kStripColumns : 1;
#pragma unroll 1
  for (int step = first_step; step < first_step + steps; ++step, ring.advance()) {
    float* scales = stages.scales + ring.stage() * stages.scale_floats;
    ring.await_empty();
    copy_scales<kMostRows>(scales, a, row, step);
    copy_scales<kColumns / kSpacing, kSpacing>(scales + kMostRows, b, column, step);
    cutlass::arch::cpasync_barrier_arrive_noinc(ring.full_barrier());
  }
}

// In 16 swizzled lines, the address that a lane gives to ldmatrix or stmatrix for the four
// matrices that start `bytes` along the lines.
__device__ __forceinline__ uint32_t fragment_offset(int bytes) {
  const unsigned lane = threadIdx.x % kWarpSize;
  return (lane % 16 * kBoxBytes + (lane / 16 ^ lane % 8) * 16) ^ bytes;
}

}  // namespace hpc::quant::eight
