#include "quant/eight/portable.h"

#include "quant/eight/integer_product.cuh"
#include "quant/eight/tile_end.cuh"
#include "tile/sm80/main_loop.cuh"

namespace hpc::quant::eight {
namespace {

// In the order of _TILES in hpc_ops/quant/routes/eight/portable.py.
constexpr sm80::Cut kTiles[] = {
    {16, 32, 256, 1, 1, 8, 6, 2, false},
    {64, 64, 128, 2, 2, 2, 4, 2, false},
    {128, 128, 64, 2, 2, 1, 4, 2, false},
};

// Blocks walk a band of rows column by column, so that they share their factors in L2.
template <class S>
__device__ __forceinline__ Place own_corner(const Product& product) {
  constexpr unsigned kBandRows = 16;
  const unsigned rows = ceil_div(product.m(), S::kRows);
  const unsigned per_band = kBandRows * ceil_div(product.n(), S::kColumns);
  const unsigned first_row = blockIdx.x / per_band * kBandRows, in_band = blockIdx.x % per_band;
  const unsigned band_rows = min(rows - first_row, kBandRows);
  return {int(first_row + in_band % band_rows) * S::kRows, int(in_band / band_rows) * S::kColumns};
}

__device__ __forceinline__ sm80::Factor k_major(const Factor& factor) {
  return {factor.data, factor.layout.stride, factor.layout.rows, true};
}

template <class S>
__global__ void __launch_bounds__(S::kThreads, S::kCut.blocks)
    portable_kernel(const __grid_constant__ Product product) {
  using Sums = Pack<uint32_t, kRunLength>;
  extern __shared__ __align__(128) char portable_memory[];
  auto& end =
      *reinterpret_cast<TileEnd<S::kRows, S::kColumns>*>(portable_memory + S::shared_bytes());
  const Place corner = own_corner<S>(product);
  const sm80::TileTask task{
      k_major(product.x), k_major(product.weight), {}, corner.row, corner.column, 0, product.depth};
  auto loop = sm80::main_loop<S, true, true>(task, portable_memory);
  loop.start();
  if (S::warp() == 0) end.load(product, corner.row, corner.column);
  sm80::WarpProduct<S> warp_product;
  loop.finish(warp_product);
  const RunWriter writer(product.output);
  auto* parts = reinterpret_cast<uint32_t*>(portable_memory);
  warp_product.stage(parts);
  __syncthreads();

  constexpr int kLineRuns = S::kColumns / kRunLength;
  const int column = threadIdx.x % kLineRuns * kRunLength;
  const int rows =
      corner.column + column < product.n() ? min(product.m() - corner.row, S::kRows) : 0;
#pragma unroll 1
  for (int row = threadIdx.x / kLineRuns; row < rows; row += S::kThreads / kLineRuns) {
    Sums sums = {};
#pragma unroll
    for (int part = 0; part < S::kCut.warps_k; ++part) {
      const Sums terms = Sums::load(parts + part * S::kPartFloats + row * S::kLineFloats + column);
#pragma unroll
      for (int i = 0; i < kRunLength; ++i) sums.words[i] += terms.words[i];
    }
    end.finish(product, writer, corner, {row, column}, sums);
  }
}

}  // namespace

void portable_product(const Context& context, const PortableParams& params) {
  const Product& product = params.product;
  dispatch_value<0, 1, 2>(params.tile, [&]<int kTile>() {
    using S = sm80::Shape<int8_t, kTiles[kTile]>;
    const int64_t blocks =
        int64_t{ceil_div(product.m(), S::kRows)} * ceil_div(product.n(), S::kColumns);
    const int shared_bytes = S::shared_bytes() + sizeof(TileEnd<S::kRows, S::kColumns>);
    launch<portable_kernel<S>>(context, {blocks, S::kThreads, shared_bytes}, product);
  });
}

}  // namespace hpc::quant::eight
