// A block's sums in shared memory, laid out as the output is, and their way from there: summed over
// the cluster, and then through the epilogue or to the partial sums.
#pragma once

#include "device/math.cuh"
#include "gemm/thin/grid.cuh"
#include "gemm/thin/output.cuh"
#include "gemm/thin/part_sum.h"
#include "tile/sm90/cluster_sum.cuh"

namespace hpc::thin {

// hpc_ops/gemm/routes/few_rows/cuts.py knows the size.
struct TileLayout {
  int line;  // Padded, so that a tensor core's fragment spreads over the banks.
  int row_step, token_step, floats;

  explicit TileLayout(const Cut& cut)
      : line(8 * ceil_div(cut.swapped ? cut.tile_tokens : cut.tile_rows, 8) + kQuad),
        row_step(cut.swapped ? line : 1),
        token_step(cut.swapped ? 1 : line),
        floats(line * (cut.swapped ? cut.tile_rows : cut.tile_tokens)) {}

  __device__ __forceinline__ int at(int row, int token) const {
    return row * row_step + token * token_step;
  }
};

// All that a kernel needs besides its factors. Must be part of a __grid_constant__ parameter.
struct Destination {
  Grid grid;
  TileLayout layout;
  Output output;
  float* partials;

  Destination(const Output& output, const Cut& cut, int step_depth, float* partials)
      : grid(output.size, cut, step_depth), layout(cut), output(output), partials(partials) {
    const int side = cut.swapped ? cut.tile_tokens : cut.tile_rows;
    require(side % kQuad == 0 || side >= output.size.n, "tiles that start on whole quads");
  }
};

// For all threads of the block. T is the factors' type.
template <class T>
class StagedTile {
 public:
  __device__ __forceinline__ StagedTile(const Destination& destination, const Piece& piece)
      : destination_(destination), piece_(piece) {
    const Cut& cut = destination.grid.cut();
    first_row_ = cut.swapped ? piece.row : piece.token;
    first_column_ = cut.swapped ? piece.token : piece.row;
    line_quads_ = ceil_div(cut.swapped ? piece.tokens : piece.rows, kQuad);
    quads_ = line_quads_ * (cut.swapped ? piece.rows : piece.tokens);
    // The blocks of a cluster take turns, warp by warp.
    const int warp = threadIdx.x / kWarpSize * cut.cluster + piece.rank;
    first_quad_ = warp * kWarpSize + threadIdx.x % kWarpSize;
    settle(first_row_, first_column_, line_quads_, quads_, first_quad_);
  }

  __device__ __forceinline__ void prefetch_addends() const {
    const Output& output = destination_.output;
    if (!output.bias.data && !output.residual.data) return;
    with_output_type<T>(output, [&]<class Out>() {
#pragma unroll 1
      for (int quad = first_quad_; quad < quads_; quad += stride()) {
        run_at<Out>(spot_of(quad)).prefetch_addends();
      }
    });
  }

  // A large tile is faster with several quads on their way at once.
  template <int kAtOnce>
  __device__ __forceinline__ void finish(const float* tile) const {
    const Output& output = destination_.output;
    const ClusterSum cluster(destination_.grid.cut().cluster);
    if (destination_.grid.cut().parts > 1) {
      const int row_quads = ceil_div(output.size.n, kQuad);
      const int first_row = (piece_.part * output.size.batch + piece_.batch) * output.size.m;
      auto* partials = reinterpret_cast<Sums*>(destination_.partials + first_column_);
      for_each_sum<kAtOnce>(cluster, tile, [&](Spot spot, const Sums& sums) {
        partials[(first_row + first_row_ + spot.line) * row_quads + spot.quad] = sums;
      });
    } else {
      with_output_type<T>(output, [&]<class Out>() { store<Out, kAtOnce>(cluster, tile); });
    }
    cluster.leave();
  }

 private:
  using Sums = Pack<float, kQuad>;

  struct Spot {
    int line, quad;
  };

  __device__ __forceinline__ int stride() const {
    return blockDim.x * destination_.grid.cut().cluster;
  }

  __device__ __forceinline__ Spot spot_of(int quad) const {
    const int line = thread_quotient(quad, line_quads_);
    return {line, quad - line * line_quads_};
  }

  template <class Out>
  __device__ __forceinline__ OutputRun<Out, kQuad> run_at(Spot spot) const {
    return {destination_.output, piece_.batch, first_row_ + spot.line,
            first_column_ + spot.quad * kQuad};
  }

  template <class Out, int kAtOnce>
  __device__ __forceinline__ void store(const ClusterSum& cluster, const float* tile) const {
    if (std::is_same_v<Out, T> && OutputRun<Out, kQuad>::is_plain(destination_.output)) {
      return for_each_sum<kAtOnce>(cluster, tile, [&](Spot spot, const Sums& sums) {
        run_at<Out>(spot).finish_plain(sums);
      });
    }
    for_each_sum<1>(cluster, tile, [&](Spot spot, const Sums& sums) {
      auto run = run_at<Out>(spot);
      run.load_addends();
      run.finish(sums);
    });
  }

  template <int kAtOnce, class Use>
  __device__ __forceinline__ void for_each_sum(const ClusterSum& cluster, const float* tile,
                                               Use use) const {
#pragma unroll 1
    for (int first = first_quad_; first < quads_; first += kAtOnce * stride()) {
      Spot spots[kAtOnce];
      const float4* sources[kAtOnce];
      float4 sums[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int quad = first + i * stride();
        spots[i] = spot_of(quad < quads_ ? quad : first);
        const float* line = tile + spots[i].line * destination_.layout.line;
        sources[i] = reinterpret_cast<const float4*>(line) + spots[i].quad;
      }
      cluster.sum(sources, sums);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (i == 0 || first + i * stride() < quads_) use(spots[i], bits_as<Sums>(sums[i]));
      }
    }
  }

  const Destination& destination_;
  const Piece& piece_;
  int first_row_, first_column_, line_quads_, quads_, first_quad_;
};

}  // namespace hpc::thin
