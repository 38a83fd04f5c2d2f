// The tiles that are compiled, in the order of hpc_ops/gemm/routes/pipelined/tiles.py.
#pragma once

#include "gemm/pipelined/job.cuh"
#include "tile/sm80/kernel.cuh"

namespace hpc::sm80 {

constexpr Cut kHalfTiles[] = {
    {16, 16, 128, 1, 1, 8, 6, 2},  {32, 32, 32, 2, 2, 1, 4, 4},
    {32, 32, 128, 2, 1, 4, 4, 2},  {16, 64, 128, 1, 2, 4, 4, 2},
    {64, 16, 128, 2, 1, 4, 4, 2},  {32, 64, 64, 1, 2, 2, 4, 3},
    {64, 32, 64, 2, 1, 2, 4, 3},   {64, 64, 64, 2, 2, 2, 4, 2},
    {64, 128, 16, 2, 2, 1, 4, 4},  {64, 128, 32, 2, 2, 1, 4, 3},
    {128, 128, 64, 2, 4, 1, 2, 2}, {128, 128, 64, 2, 2, 1, 3, 2, false},
};

constexpr Cut kFloatTiles[] = {
    {16, 16, 128, 1, 1, 8, 4, 2},
    {32, 32, 32, 2, 2, 2, 6, 2},
    {64, 64, 32, 2, 2, 1, 4, 2},
    {128, 64, 32, 2, 2, 1, 4, 2, false},
};

template <class T, const auto& kTiles>
void launch_tile(const Context& context, const PipelinedParams& params) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    dispatch_value<kIndex...>(params.split.tile, [&]<int kTile>() {
      using S = Shape<T, kTiles[kTile]>;
      const ProductJob<S> job(params);
      launch_pipelined<S>(context, job.blocks(), job, params.split.depth);
    });
  }(std::make_integer_sequence<int, std::size(kTiles)>());
}

template <class T>
void pipelined_in(const Context& context, const PipelinedParams& params) {
  if constexpr (sizeof(Stored<T>) == 2) {
    launch_tile<T, kHalfTiles>(context, params);
  } else {
    launch_tile<T, kFloatTiles>(context, params);
  }
}

}  // namespace hpc::sm80
