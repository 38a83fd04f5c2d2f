// Launches the grouped jobs.
#pragma once

// For wgmma's widths of 160 and 224.
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED

#include "gemm/grouped/sm90/depth_job.cuh"
#include "gemm/grouped/sm90/rows_job.cuh"

namespace hpc::sm90 {

template <class Job>
void launch_grouped(const Context& context, const GroupedArguments& arguments) {
  const GroupedTiling& tiling = arguments.tiling;
  launch_blocks<Job>(context, tiling.clusters, tiling.cluster, tiling.stages, arguments);
}

template <class T>
void grouped_in(const Context& context, const GroupedParams& params) {
  const auto& [product, tiling, list] = params;
  const int m = product.m, n = product.n, k = product.k;
  if (product.cut == Cut::kDepth) {
    const GroupedArguments arguments{{product.a, 1, m, k, tiling.tile_m, 1},
                                     {product.b, 1, n, k, tiling.tile_n, tiling.cluster},
                                     product,
                                     tiling};
    require(tiling.tile_m == 128, "tiles of 128 rows");
    return dispatch_value<128, 256>(tiling.tile_n, [&]<int kTileN>() {
      launch_grouped<DepthJob<T, 128, kTileN>>(context, arguments);
    });
  }
  const GroupedArguments arguments{{product.b, product.groups.count, n, k, tiling.tile_m, 1},
                                   {product.a, 1, m, k, tiling.chunk_rows, tiling.cluster},
                                   product,
                                   tiling};
  if (tiling.tile_m == 64) return launch_grouped<RowsJob<T, 64, 64>>(context, arguments);
  dispatch_value<64, 256>(tiling.tile_n, [&]<int kTileN>() {
    launch_grouped<RowsJob<T, 128, kTileN>>(context, arguments);
  });
}

}  // namespace hpc::sm90
