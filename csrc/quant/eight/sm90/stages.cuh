// The stages of an 8-bit product, and the producers that fill them. A stage holds one step: the
// tile of A, whose rows go on wgmma's 64-row side, then that of B, whose rows are the sum's
// columns.
#pragma once

// CuTe leaves out the instructions for most widths unless it is asked.
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED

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

// A row's scales are neighbours in memory, so those of several steps are fetched together.
constexpr int kStepsTogether = 4;

// The scales of 16 columns are stored in an order that puts each thread's four side by side.
constexpr int kShuffledColumns = 16;
__device__ __forceinline__ int column_of_slot(int slot) {
  return slot & ~14 | slot >> 1 & 6 | slot << 2 & 8;
}

// The scales of each step: the rows', then the columns'. Each thread has its own copy, as a cursor.
class ScaleRing {
 public:
  // Padded, so that the steps of a fetch do not meet in a bank.
  static constexpr int step_floats(StepScales scales, int columns) {
    if (scales == StepScales::kNone) return 0;
    return kMostRows + (scales == StepScales::kColumns ? columns : 0) + 8;
  }

  static constexpr int bytes(StepScales scales, int columns, int stages) {
    return (stages + kStepsTogether - 1) * step_floats(scales, columns) * sizeof(float);
  }

  __device__ __forceinline__ ScaleRing(char* memory, int stages)
      : start_(reinterpret_cast<float*>(memory)), slots_(stages + kStepsTogether - 1) {}

  __device__ __forceinline__ float* step(int floats, int ahead = 0) const {
    return start_ + wrapped(slot_ + ahead) * floats;
  }

  __device__ __forceinline__ void advance() { slot_ = wrapped(slot_ + 1); }

 private:
  __device__ __forceinline__ int wrapped(int slot) const {
    return slot < slots_ ? slot : slot - slots_;
  }

  float* const start_;
  const int slots_;
  int slot_ = 0;
};

struct Stages {
  char* tiles;
  int a_bytes, bytes;
};

// The arrivals that make a stage full: a thread for each factor, and those of the scales.
constexpr int full_arrivals(StepScales scales, int scale_threads = kWarpSize) {
  return 2 + (scales == StepScales::kNone ? 0 : scale_threads);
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
__device__ __forceinline__ void fill_scales(Pipeline& ring, ScaleRing& scale_ring, const Factor& a,
                                            int row, const Factor& b, int column, int first_step,
                                            int steps) {
  constexpr int kSpacing = kScales == StepScales::kStrips ? kStripColumns : 1;
  constexpr bool kShuffles = kScales == StepScales::kColumns && kColumns % kShuffledColumns == 0;
  const int lane = threadIdx.x % kWarpSize, ahead = lane % kStepsTogether;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ring.advance(), scale_ring.advance()) {
    const auto fetch = [&](float* target, const Factor& factor, int first, int count, auto row_of) {
      const float* source = factor.scales + (first_step + step + ahead) * factor.layout.step_stride;
#pragma unroll 4
      for (int done = 0; done < count; done += kWarpSize / kStepsTogether) {
        const int index = done + lane / kStepsTogether;
        copy_scale(target + index, source + scale_index(factor.layout, first + row_of(index)));
      }
    };
    ring.await_empty();
    if (step % kStepsTogether == 0 && step + ahead < steps) {
      float* scales = scale_ring.step(ScaleRing::step_floats(kScales, kColumns), ahead);
      fetch(scales, a, row, kMostRows, [](int slot) { return slot; });
      fetch(scales + kMostRows, b, column, kColumns / kSpacing,
            [](int slot) { return kShuffles ? column_of_slot(slot) : slot * kSpacing; });
    }
    __syncwarp();
    cutlass::arch::cpasync_barrier_arrive_noinc(ring.full_barrier());
  }
}

}  // namespace hpc::quant::eight
