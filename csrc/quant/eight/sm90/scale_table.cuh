// Both factors' scales, copied so that those of a step are neighbours. The copy engine can then
// fetch a tile's, which leaves shared memory more time for the products than `fill_scales` does.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "core/context.h"
#include "quant/eight/sm90/stages.cuh"

namespace hpc::quant::eight {

// A line for each step, of quads: the rows' scales, then the columns' as `Promoter` reads them.
// hpc_ops/quant/routes/eight/tiles.py knows the size.
struct ScaleTable {
  static constexpr int kWidestTile = 256;

  float4* quads;  // Null if there is no table.
  int row_quads, line_quads;

  ScaleTable(float* memory, const Product& product)
      : quads(reinterpret_cast<float4*>(memory)),
        row_quads(quads_of(product.m())),
        line_quads(row_quads + quads_of(product.n())) {}

  void write(const Context& context, const Product& product) const;

  // For one thread, in place of `fill_scales`.
  template <int kColumns>
  __device__ __forceinline__ void fill(Pipeline& ring, ScaleRing& scale_ring, int row, int column,
                                       int steps) const {
    constexpr int kRowBytes = kMostRows * sizeof(float);
    constexpr int kColumnBytes = kColumns * sizeof(float);
    const int first_column = row_quads + column / 4;
    const float4* line = quads;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance(), scale_ring.advance()) {
      float* scales = scale_ring.step(ScaleRing::step_floats(StepScales::kColumns, kColumns));
      uint64_t* barrier = ring.acquire(kRowBytes + kColumnBytes);
      cute::SM90_BULK_COPY_G2S::copy(line + row / 4, barrier, scales, kRowBytes);
      cute::SM90_BULK_COPY_G2S::copy(line + first_column, barrier, scales + kMostRows,
                                     kColumnBytes);
      line += line_quads;
    }
  }

 private:
  // With room for a tile that starts anywhere in the matrix.
  static int quads_of(int rows) { return (ceil_div(rows, kWidestTile) + 1) * (kWidestTile / 4); }
};

}  // namespace hpc::quant::eight
