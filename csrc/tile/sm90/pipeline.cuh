// A ring of shared-memory stages, filled by the copy engine and emptied by consumer warps.
// Every block of a cluster must pass through the same sequence of stages.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>

#include "device/pack.cuh"

namespace hpc::sm90 {

constexpr int kMaxStages = 16;

struct PipelineBarriers {
  uint64_t full[kMaxStages];
  // Counts the warps of the whole cluster, since a block's loads land in its neighbours too.
  uint64_t empty[kMaxStages];
};

// Each thread that takes part holds its own copy, as a cursor.
class Pipeline {
  using Barrier = cutlass::arch::ClusterTransactionBarrier;

 public:
  __device__ Pipeline(PipelineBarriers& barriers, int stages, int cluster_size)
      : barriers_(barriers), stages_(stages), cluster_size_(cluster_size) {}

  // For every thread of the cluster, before any other use.
  __device__ __forceinline__ void initialize(int consumer_warps) {
    if (threadIdx.x < stages_) {
      Barrier::init(&barriers_.full[threadIdx.x], 1);
      Barrier::init(&barriers_.empty[threadIdx.x], consumer_warps * cluster_size_);
      cutlass::arch::fence_barrier_init();
    }
    __syncthreads();
    if (cluster_size_ > 1) {
      cute::cluster_arrive_relaxed();
      cute::cluster_wait();
    }
  }

  __device__ __forceinline__ int stage() const { return stage_; }

  __device__ __forceinline__ void advance() {
    if (++stage_ == stages_) {
      stage_ = 0;
      phase_ ^= 1;
    }
  }

  // Producer: waits until the stage is free, and returns the barrier that its loads must signal.
  __device__ __forceinline__ uint64_t* acquire(int bytes) {
    Barrier::wait(&barriers_.empty[stage_], phase_ ^ 1);
    Barrier::arrive_and_expect_tx(&barriers_.full[stage_], bytes);
    return &barriers_.full[stage_];
  }

  // Producer: keeps the block alive until its neighbours have stopped signalling it.
  __device__ __forceinline__ void retire() {
    if (cluster_size_ == 1) return;
    for (int i = 0; i < stages_; ++i, advance()) {
      Barrier::wait(&barriers_.empty[stage_], phase_ ^ 1);
    }
  }

  __device__ __forceinline__ void await_full() { Barrier::wait(&barriers_.full[stage_], phase_); }

  // Consumer, as a whole warp: frees the stage before the current one.
  __device__ __forceinline__ void release_previous() {
    const int lane = threadIdx.x % kWarpSize;
    const int previous = (stage_ == 0 ? stages_ : stage_) - 1;
    Barrier::arrive(&barriers_.empty[previous], lane, lane < cluster_size_);
  }

 private:
  PipelineBarriers& barriers_;
  const int stages_, cluster_size_;
  int stage_ = 0;
  uint32_t phase_ = 0;
};

}  // namespace hpc::sm90
