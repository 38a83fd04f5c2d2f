// What the grouped jobs share. Of the producer warps, the first two load a factor each and the
// third plans. A cluster's blocks lie side by side along the first factor, and share the second.
#pragma once

#include "gemm/grouped/grouped.h"
#include "gemm/grouped/sm90/fp32_store.cuh"
#include "tile/group_walk.cuh"
#include "tile/sm90/block.cuh"
#include "tile/sm90/work_queue.cuh"

namespace hpc::sm90 {

struct GroupedArguments {
  TileSource first, second;  // Along the sum's rows, and along its columns.
  GroupedProduct product;
  GroupedTiling tiling;
};

struct GroupedWork {
  int group;
  int row, column;  // Where the tile starts in the first factor, and in the second.
  int begin, end;   // The tile's part of the dimension that is cut.
  int steps;
};

template <class T, int kTileM, int kTileN>
class GroupedJob : public BlockShape<T, kTileM, kTileN> {
 public:
  using Arguments = GroupedArguments;
  using Work = GroupedWork;
  using Queue = WorkQueue<Work>;
  static constexpr bool kHasEmptySums = true;

  __device__ __forceinline__ int stages() const { return arguments_.tiling.stages; }
  __device__ __forceinline__ int cluster_size() const { return arguments_.tiling.cluster; }

  __device__ __forceinline__ bool first(Work& work) {
    await_prior_kernels();
    return next(work);
  }

  __device__ __forceinline__ bool next(Work& work) { return queue_.take(work); }

  template <class Body>
  __device__ __forceinline__ void with_activation(Body body) const {
    body.template operator()<Activation::kNone>();
  }

 protected:
  static constexpr int kPlanner = 2;

  __device__ GroupedJob(const Arguments& arguments, typename Queue::Shared& queue)
      : arguments_(arguments), queue_(queue) {}

  __device__ __forceinline__ void prepare_roles(int producer, int producer_warps) {
    if (producer == 0) arguments_.first.prefetch_map();
    if (producer == 1) arguments_.second.prefetch_map();
    if (producer == kPlanner && cute::elect_one_sync()) {
      queue_.initialize(this->kConsumerWarps + producer_warps - 1);
    }
  }

  __device__ __forceinline__ int rank() const { return blockIdx.x & (cluster_size() - 1); }

  __device__ __forceinline__ Share second_share() const {
    return {rank(), static_cast<uint16_t>((1 << cluster_size()) - 1)};
  }

  // The clusters' tiles that cover so many rows of the first factor, and a block's row in one.
  __device__ __forceinline__ int patches(int rows) const {
    return ceil_div<unsigned>(rows, kTileM * cluster_size());
  }
  __device__ __forceinline__ int row_in(int patch) const {
    return (patch * cluster_size() + rank()) * kTileM;
  }

  // Cluster c takes patches c, c + clusters, and so on, while `find(patch, work)` finds them.
  template <class Find>
  __device__ __forceinline__ void plan(Find find) {
    int patch = blockIdx.x / cluster_size() - arguments_.tiling.clusters;
    await_prior_kernels();
    queue_.fill([&](Work& work) { return find(patch += arguments_.tiling.clusters, work); });
  }

  const Arguments& arguments_;
  Queue queue_;
};

}  // namespace hpc::sm90
