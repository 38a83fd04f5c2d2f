// Lets one warp find a block's work ahead of time, and hand it to the block's other roles.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>

#include "device/pack.cuh"

namespace hpc::sm90 {

// Each thread that takes part holds its own copy, as a cursor. Work has `steps`, never negative.
template <class Work>
class WorkQueue {
  using Barrier = cutlass::arch::ClusterBarrier;
  static constexpr unsigned kSlots = 4;

 public:
  struct Shared {
    Work slots[kSlots];
    uint64_t full[kSlots], empty[kSlots];
  };

  __device__ explicit WorkQueue(Shared& shared) : shared_(shared) {}

  // For one thread, before the block's first barrier. A reader is a warp or a lone thread.
  __device__ __forceinline__ void initialize(int readers) {
#pragma unroll
    for (int i = 0; i < kSlots; ++i) {
      Barrier::init(&shared_.full[i], 1);
      Barrier::init(&shared_.empty[i], readers);
    }
  }

  // The planning warp's whole life. It calls `find(work)` until that returns false.
  template <class Find>
  __device__ __forceinline__ void fill(Find find) {
    bool found;
#pragma unroll 1
    do {
      Work work{};
      found = find(work);
      if (!found) work.steps = -1;
      if (threadIdx.x % kWarpSize == 0) {
        Barrier::wait(&shared_.empty[slot()], phase() ^ 1);
        shared_.slots[slot()] = work;
        Barrier::arrive(&shared_.full[slot()]);
      }
      __syncwarp();
      ++position_;
    } while (found);
  }

  // For a thread that will call `take` without the rest of its warp.
  __device__ __forceinline__ void read_alone() { is_alone_ = true; }

  __device__ __forceinline__ bool take(Work& work) {
    Barrier::wait(&shared_.full[slot()], phase());
    work = shared_.slots[slot()];
    if (!is_alone_) {
      // A shuffled value is known to be the same in the whole warp, as loops around wgmma need.
      work.steps = __shfl_sync(kFullWarp, work.steps, 0);
      __syncwarp();
    }
    if (is_alone_ || threadIdx.x % kWarpSize == 0) Barrier::arrive(&shared_.empty[slot()]);
    ++position_;
    return work.steps >= 0;
  }

 private:
  __device__ __forceinline__ unsigned slot() const { return position_ % kSlots; }
  __device__ __forceinline__ unsigned phase() const { return position_ / kSlots % 2; }

  Shared& shared_;
  unsigned position_ = 0;
  bool is_alone_ = false;
};

}  // namespace hpc::sm90
