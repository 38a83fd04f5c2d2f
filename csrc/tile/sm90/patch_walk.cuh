// The part of a job that takes its tiles from a `Scheduler`. The grid has no more clusters than
// there are units of work.
#pragma once

#include "core/launch.cuh"
#include "tile/scheduler.cuh"
#include "tile/sm90/loader.cuh"

namespace hpc::sm90 {

class PatchWalk {
 public:
  using Work = hpc::Work;

  __device__ explicit PatchWalk(const Scheduler& scheduler) : scheduler_(scheduler) {}

  __device__ __forceinline__ int stages() const { return scheduler_.tiling().stages; }
  __device__ __forceinline__ int cluster_size() const { return scheduler_.cluster_size(); }

  __device__ __forceinline__ bool first(Work& work) {
    unit_ = scheduler_.first_unit(blockIdx.x);
    work = scheduler_.work(unit_, seat_);
    await_prior_kernels();
    return true;
  }

  __device__ __forceinline__ bool next(Work& work) {
    work = scheduler_.next(unit_, seat_);
    return work.steps != 0;
  }

  // Blocks in one row of the cluster share A, and those in one column share B.
  __device__ __forceinline__ Share a_share() const {
    const Tiling& tiling = scheduler_.tiling();
    uint16_t receivers = 0;
#pragma unroll 1
    for (int i = 0; i < tiling.cluster_n; ++i) receivers |= 1 << (i * tiling.cluster_m + seat_.row);
    return {seat_.column, receivers};
  }

  __device__ __forceinline__ Share b_share() const {
    const int rows = scheduler_.tiling().cluster_m;
    return {seat_.row, static_cast<uint16_t>(((1 << rows) - 1) << (seat_.column * rows))};
  }

 private:
  const Scheduler& scheduler_;
  const Seat seat_ = scheduler_.seat_of(blockIdx.x);
  int unit_;
};

}  // namespace hpc::sm90
