// A ring of shared-memory stages, filled by the copy engine and emptied by consumer warps.
// Every block of a cluster must pass through the same sequence of stages.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>

#include "device/pack.cuh"

namespace hpc::sm90 {

constexpr int kMaxStages = 12;

struct PipelineBarriers {
  uint64_t full[kMaxStages];
  // Counts the warps of the whole cluster, since a block's loads land in its neighbours too.
  uint64_t empty[kMaxStages];
};

// Each thread that takes part holds its own copy, as a cursor.
class Pipeline {
  using Barrier = cutlass::arch::ClusterTransactionBarrier;

 public:
  // A block of a cluster that shares no loads gives a size of 1, and its own rank as the first.
  __device__ Pipeline(PipelineBarriers& barriers, int stages, int cluster_size, int first_rank = 0)
      : barriers_(barriers),
        stages_(stages),
        cluster_size_(cluster_size),
        first_rank_(first_rank) {}

  // In place of `initialize`, for all but the last of a kernel's pipelines.
  __device__ __forceinline__ void prepare(unsigned warp, int full_arrivals, int consumer_warps) {
    // Barriers are set up one at a time, even by a whole warp, so two warps share the work.
    if (warp < 2 && cute::elect_one_sync()) {
      uint64_t* barriers = warp ? barriers_.empty : barriers_.full;
      const int arrivals = warp ? consumer_warps * cluster_size_ : full_arrivals;
#pragma unroll
      for (int i = 0; i < kMaxStages; ++i) Barrier::init(&barriers[i], arrivals);
      cutlass::arch::fence_barrier_init();
    }
  }

  // For every thread of the cluster, before any other use.
  __device__ __forceinline__ void initialize(int warp, int full_arrivals, int consumer_warps) {
    prepare(warp, full_arrivals, consumer_warps);
    __syncthreads();
    if (cluster_size_ > 1) {
      cute::cluster_arrive_relaxed();
      cute::cluster_wait();
    }
  }

  __device__ __forceinline__ int stage() const { return stage_; }
  __device__ __forceinline__ uint32_t phase() const { return phase_; }

  __device__ __forceinline__ void advance() {
    previous_ = stage_;
    if (++stage_ == stages_) {
      stage_ = 0;
      phase_ ^= 1;
    }
  }

  __device__ __forceinline__ void await_empty() {
    Barrier::wait(&barriers_.empty[stage_], phase_ ^ 1);
  }

  // For a producer that arrives in a way of its own, after `await_empty`.
  __device__ __forceinline__ uint64_t* full_barrier() const { return &barriers_.full[stage_]; }

  // Producer: waits until the stage is free, and returns the barrier that its loads must signal.
  __device__ __forceinline__ uint64_t* acquire(int bytes) {
    await_empty();
    Barrier::arrive_and_expect_tx(full_barrier(), bytes);
    return full_barrier();
  }

  // Producer: keeps the block alive until its neighbours have stopped signalling it.
  __device__ __forceinline__ void retire() {
    if (cluster_size_ == 1) return;
#pragma unroll 1
    for (int i = 0; i < stages_; ++i, advance()) await_empty();
  }

  __device__ __forceinline__ void await_full() { Barrier::wait(&barriers_.full[stage_], phase_); }

  // Consumer, as a whole warp: frees the stage before the current one.
  __device__ __forceinline__ void release_previous(bool exists = true) {
    const int lane = threadIdx.x % kWarpSize;
    // Predicated by hand: a branch would cost a small tile a tenth of its step.
    asm volatile(
        "{ .reg .pred p; .reg .b32 remote; setp.ne.b32 p, %2, 0;\n"
        "mapa.shared::cluster.u32 remote, %0, %1;\n"
        "@p mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(
            cute::cast_smem_ptr_to_uint(&barriers_.empty[previous_])),
        "r"(first_rank_ + (lane & (cluster_size_ - 1))), "r"(int{exists && lane < cluster_size_})
        : "memory");
  }

 private:
  PipelineBarriers& barriers_;
  const int stages_, cluster_size_, first_rank_;
  int stage_ = 0, previous_ = 0;
  uint32_t phase_ = 0;
};

}  // namespace hpc::sm90
