// Grouped products on the portable main loop, with a block for each tile that there might be.
#pragma once

#include "gemm/grouped/grouped.h"
#include "tile/group_walk.cuh"
#include "tile/sm80/kernel.cuh"

namespace hpc::sm80 {

constexpr int kListingThreads = 128, kListingBlocks = 512;

__device__ __forceinline__ GroupWalk walk_of(const GroupedProduct& product) {
  return {product.groups, product.cut != hpc::Cut::kDepth && product.fills_tail};
}

template <int kSide>
__device__ __forceinline__ ListedTile find_tile(const GroupedProduct& product, GroupWalk& walk,
                                                int tile) {
  const int columns = ceil_div(product.n, kSide);
  if (product.cut == hpc::Cut::kDepth) {
    Group group;
    GridPlace place;
    if (find_in_grids(walk, tile, ceil_div(product.m, kSide), columns, group, place)) {
      return {group.index, place.row * kSide, place.column * kSide, group.begin, group.end};
    }
  } else if (Slice slice; find_slice<kSide>(walk, tile, columns, 1, slice)) {
    return {slice.group, slice.begin, slice.column * kSide, slice.begin, slice.end};
  }
  return {.group = -1};
}

// With many groups, every block would otherwise walk a long way to its tile.
template <int kSide>
__global__ void __launch_bounds__(kListingThreads)
    list_tiles_kernel(const __grid_constant__ GroupedParams params) {
  constexpr int kWarps = kListingBlocks * kListingThreads / kWarpSize;
  GroupWalk walk = walk_of(params.product);
  await_prior_kernels();
  const int warp = (blockIdx.x * kListingThreads + threadIdx.x) / kWarpSize;
  for (int tile = warp; tile < params.tiling.clusters; tile += kWarps) {
    const ListedTile found = find_tile<kSide>(params.product, walk, tile);
    if (threadIdx.x % kWarpSize == 0) params.list[tile] = found;
  }
}

template <class S>
struct GroupedJob {
  using E = typename S::Element;
  static_assert(S::kRows == S::kColumns);

  GroupedProduct product;
  const ListedTile* list;

  template <class Body>
  __device__ __forceinline__ void for_each_tile(Body body) const {
    // In shared memory, since the main loop has no registers to spare.
    __shared__ std::aligned_storage_t<sizeof(TileTask), alignof(TileTask)> memory;
    auto& task = reinterpret_cast<TileTask&>(memory);
    bool exists = false;
    await_prior_kernels();
    if (threadIdx.x < kWarpSize) {
      GroupWalk walk = walk_of(product);
      const ListedTile tile =
          list ? list[blockIdx.x] : find_tile<S::kRows>(product, walk, blockIdx.x);
      exists = tile.group >= 0;
      if (threadIdx.x == 0) task = task_of(tile);
    }
    if (__syncthreads_or(exists)) body(task);
  }

  __device__ __forceinline__ TileTask task_of(const ListedTile& tile) const {
    const auto [group, row, column, begin, end] = tile;
    const bool is_fp32 = product.out_dtype == DType::kFp32;
    const int64_t out_bytes = is_fp32 ? sizeof(float) : sizeof(E);
    if (product.cut == hpc::Cut::kDepth) {
      char* out = static_cast<char*>(product.out) + out_bytes * group * product.m * product.n;
      return {factor(product.a, 0, product.m),
              factor(product.b, 0, product.n),
              {out, product.n, is_fp32},
              row,
              column,
              begin,
              end - begin};
    }
    const bool is_tail = group == product.groups.count;
    const int depth = is_tail ? 0 : product.k;
    const Factor rows = factor(product.a, 0, end);
    const Factor own = factor(product.b, is_tail ? 0 : group, product.n);
    const auto [biases, group_stride, stride] = product.bias;
    const char* bias = biases && !is_tail
                           ? static_cast<const char*>(biases) + out_bytes * group * group_stride
                           : nullptr;
    if (product.cut == hpc::Cut::kRows) {
      const TileOutput output{
          .out = product.out, .stride = product.n, .is_fp32 = is_fp32, .bias = {bias, 0, stride}};
      return {rows, own, output, row, column, 0, depth};
    }
    const TileOutput output{
        .out = product.out, .stride = product.m, .is_fp32 = is_fp32, .residual = {bias, stride, 0}};
    return {own, rows, output, column, row, 0, depth};
  }

  static __device__ __forceinline__ Factor factor(const Matrices& matrices, int group, int rows) {
    const MatrixLayout& layout = matrices.layout;
    return {static_cast<const E*>(matrices.data) + group * layout.batch_stride, layout.stride, rows,
            layout.row_major};
  }
};

template <class T>
using SmallShape = Shape<T, Cut{64, 64, 32, 2, 2, 1, 4, 3}>;

// For lines that start on 16-byte boundaries.
template <class T>
using LargeShape = Shape<T, sizeof(Stored<T>) == 2 ? Cut{128, 128, 64, 2, 2, 1, 3, 2, false}
                                                   : Cut{128, 128, 16, 2, 4, 1, 5, 1, false}>;

template <class T>
void grouped_in(const Context& context, const GroupedParams& params) {
  const auto run = [&]<class S>() {
    if (params.list)
      launch<list_tiles_kernel<S::kRows>>(context, {kListingBlocks, kListingThreads}, params);
    launch_pipelined<S>(context, params.tiling.clusters,
                        GroupedJob<S>{params.product, params.list});
  };
  if (params.tiling.tile_m == LargeShape<T>::kRows) return run.template operator()<LargeShape<T>>();
  run.template operator()<SmallShape<T>>();
}

}  // namespace hpc::sm80
