#include "gemm/vector/vector.h"

#include "core/launch.cuh"
#include "gemm/thin/fold.cuh"
#include "gemm/thin/staged_tile.cuh"
#include "gemm/vector/warps.cuh"

namespace hpc::thin {
namespace {

constexpr int kMostThreads = 512;

struct VectorArguments {
  Strided large, thin;
  Destination destination;
  Team team;
  int warp_rows, step_depth;
  bool k_major;
};

template <class T, class Warp>
__global__ void __launch_bounds__(kMostThreads, 1)
    vector_kernel(const __grid_constant__ VectorArguments arguments) {
  extern __shared__ float4 vector_tiles[];
  __shared__ uint64_t inbox_barrier;
  const auto& [large, thin, destination, team, warp_rows, step_depth, k_major] = arguments;
  const Piece piece = destination.grid.piece(blockIdx.x);
  const int warp = threadIdx.x / kWarpSize, turn = warp & (team.depth_warps - 1);
  const int first_row = over(warp, team.depth_warps) * warp_rows;
  const int first_k = piece.first_step * step_depth;
  const Corner<T> corner{large.template at<T>(piece.batch, piece.row + first_row, first_k),
                         thin.template at<T>(piece.batch, piece.token, first_k),
                         large.strides,
                         thin.strides,
                         piece.rows - first_row,
                         piece.tokens,
                         destination.output.size.k - first_k};
  Warp product(corner, team, k_major);
  const TileLayout& layout = destination.layout;
  const int tile_quads = layout.floats / kQuad;
  const StagedTile<T> tile(
      destination, piece,
      {vector_tiles, vector_tiles + team.depth_warps * tile_quads, &inbox_barrier});
  tile.open();
  float* own = reinterpret_cast<float*>(vector_tiles + turn * tile_quads) + layout.at(first_row, 0);
  tile.prefetch_addends();
  await_prior_kernels();
#pragma unroll 1
  for (int step = turn; step < piece.steps; step += team.depth_warps) {
    product.add(step * step_depth);
  }
  product.for_each_sum([&](int row, int token, float sum) { own[layout.at(row, token)] = sum; });
  fold(vector_tiles, team.depth_warps, tile_quads);
  tile.template finish<1>();
}

template <class T, class Warp>
void launch_vector(const Context& context, const VectorParams& params) {
  const auto& [large, thin, output, partials, dtype, cut, team, k_major] = params;
  const int rows = Warp::rows(team), depth = Warp::depth(team);
  require(cut.tile_rows * team.depth_warps == rows * team.warps, "warps that cover the tile");
  const VectorArguments arguments{large, thin,   {output, cut, depth, partials}, team, rows,
                                  depth, k_major};
  const TileLayout& layout = arguments.destination.layout;
  const int shared_bytes = (team.depth_warps * layout.floats + layout.inbox_floats) * sizeof(float);
  launch<vector_kernel<T, Warp>>(
      context,
      {arguments.destination.grid.blocks(), team.warps * kWarpSize, shared_bytes, cut.cluster},
      arguments);
  sum_parts(context, partials, cut.parts, output, dtype);
}

}  // namespace

void vector_product(const Context& context, const VectorParams& params) {
  if (params.dtype == DType::kFp32) {
    return dispatch_value<1, 4, 8>(params.cut.tile_tokens, [&]<int kTokens>() {
      launch_vector<float, FullPrecision<kTokens>>(context, params);
    });
  }
  dispatch_half(params.dtype, [&]<class T>() {
    dispatch_value<8, 16>(params.cut.tile_tokens, [&]<int kTokens>() {
      if (params.k_major) return launch_vector<T, AlongDepth<T, kTokens / 8>>(context, params);
      launch_vector<T, AlongRows<T, kTokens / 8>>(context, params);
    });
  });
}

}  // namespace hpc::thin
