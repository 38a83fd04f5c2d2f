// The way of a block's sums through shared memory, where a line of the tile is a token's.
#pragma once

#include "gemm/thin/fold.cuh"
#include "gemm/thin/staged_tile.cuh"
#include "quant/output.cuh"
#include "quant/weights/params.h"

namespace hpc::quant::weights {

// Writes kTokens of a warp's 16 rows from `sums` on. `upper` is the lane's row in the tile.
template <int kTokens>
__device__ __forceinline__ void stage_sums(float* tile, int line, const float* sums, int upper,
                                           int rows) {
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    if (upper + 8 * row >= rows) break;
    float* first = tile + threadIdx.x % 4 * 2 * line + upper + 8 * row;
#pragma unroll
    for (int i = 0; i < kTokens / 4; ++i) {
      first[(i / 2 * 8 + i % 2) * line] = sums[i / 2 * 4 + 2 * row + i % 2];
    }
  }
}

// `column` is a multiple of the run's length, and within the output.
__device__ __forceinline__ void write_run(const RunWriter& writer, int n, int token, int column,
                                          const float4 (&sums)[2]) {
  RunWriter::Values values = {sums[0].x, sums[0].y, sums[0].z, sums[0].w,
                              sums[1].x, sums[1].y, sums[1].z, sums[1].w};
  writer.write({int64_t{token} * n + column, 1, n - column, n % kRunLength == 0}, values);
}

// A product whose blocks have one tile each. Each turn stages a tile of its own.
struct SplitProduct {
  Product product;
  thin::Grid grid;
  thin::TileLayout layout;
  int turns, last_row;

  SplitProduct(const Product& product, const Split& split, int step_depth)
      : product(product),
        grid(product.shape.size, split.cut, step_depth),
        layout(split.cut),
        turns(split.turns),
        last_row(kRunLength *
                 ceil_div(std::max(product.shape.size.n - split.cut.tile_rows, 0), kRunLength)) {
    const thin::Cut& cut = split.cut;
    require(!cut.swapped && cut.parts == 1 && cut.tile_rows % kRunLength == 0, "a plain cut");
  }

  // Loads past an edge are slow, so the last tile moves back. Its neighbour writes the same bits.
  __device__ __forceinline__ thin::Piece piece() const {
    thin::Piece piece = grid.piece(blockIdx.x);
    piece.row = min(piece.row, last_row);
    piece.rows = min(grid.cut().tile_rows, product.shape.size.n - piece.row);
    return piece;
  }

  int tiles_bytes() const { return turns * layout.floats * sizeof(float); }
  int inbox_bytes() const { return layout.inbox_floats * sizeof(float); }

  __device__ __forceinline__ int line_quads() const { return layout.line / thin::kQuad; }

  // For all threads, once they have staged their sums.
  __device__ __forceinline__ void finish(const thin::Piece& piece, const ClusterSum& cluster,
                                         float4* tiles) const {
    const RunWriter writer(product.output);
    thin::fold(tiles, turns, layout.floats / thin::kQuad);
    const int line_runs = ceil_div(piece.rows, kRunLength);
    cluster.exchange();
#pragma unroll 1
    for (int run = threadIdx.x; run < cluster.own_lines() * line_runs; run += blockDim.x) {
      const int line = thread_quotient(run, line_runs), place = run - line * line_runs;
      const int quad = line * line_quads() + 2 * place;
      float4 sums[2];
      cluster.sum({quad, quad + 1}, sums);
      write_run(writer, product.shape.size.n, piece.token + cluster.first_line() + line,
                piece.row + place * kRunLength, sums);
    }
  }
};

}  // namespace hpc::quant::weights
