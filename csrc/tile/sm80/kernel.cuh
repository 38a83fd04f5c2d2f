// The product for every card from Ampere on, for operands at any address and stride.
//
// A job says which tiles each block computes:
//
//   struct Job {
//     // Calls body(task) for each TileTask of this block, the same in all of its threads. Unless
//     it
//     // calls `body` first, it must call await_prior_kernels() before it reads memory or returns.
//     template <class Body> __device__ void for_each_tile(Body body) const;
//     // Optional, on Hopper. The blocks of a cluster then have one task each, which differ only in
//     // their range of K, and their sums are added.
//     __host__ __device__ int cluster() const;
//   };
#pragma once

#include "core/launch.cuh"
#include "tile/sm80/epilogue.cuh"
#include "tile/sm80/main_loop.cuh"

namespace hpc::sm80 {

template <class Job>
__host__ __device__ __forceinline__ int cluster_of(const Job& job) {
  if constexpr (requires { job.cluster(); }) return job.cluster();
  return 1;
}

// If kSpecialise, `body` is compiled once for each pair of orders.
template <bool kSpecialise, class Body>
__device__ __forceinline__ void with_major_orders(TileTask task, Body body) {
  if constexpr (kSpecialise) {
    const int orders = 2 * task.a.k_major + task.b.k_major;
    const auto known = [&](int choice) {
      task.a.k_major = choice / 2;
      task.b.k_major = choice % 2;
      body(task);
    };
    if (orders == 3) return known(3);
    if (orders == 2) return known(2);
    if (orders == 1) return known(1);
    known(0);
  } else {
    body(task);
  }
}

template <class S>
__device__ __forceinline__ void compute_tile(const TileTask& task, char* memory,
                                             const Inbox<S>& inbox) {
  if constexpr (S::kIsLarge) {
    // The main loop has no registers to spare for the epilogue's.
    StagedSums<S> sums(task, memory);
    with_major_orders<!S::kCut.any_alignment>(task, [&](const TileTask& ordered) {
      MainLoop<S> loop(ordered, memory);
      loop.start([] {});
      sums.write(loop.finish());
    });
    TileEpilogue<S> epilogue(task, sums);
    epilogue.request_addends();
    sums.settle(task);
    epilogue.finish(inbox);
  } else {
    MainLoop<S> loop(task, memory);
    StagedSums<S> sums(task, memory);
    TileEpilogue<S> epilogue(task, sums);
    loop.start([&] { inbox.await_other_blocks(); });
    epilogue.request_addends();
    sums.write(loop.finish());
    sums.settle(task);
    epilogue.finish(inbox);
  }
}

template <class S, class Job>
__global__ void __launch_bounds__(S::kThreads, S::kCut.blocks)
    pipelined_kernel(const __grid_constant__ Job job) {
  extern __shared__ __align__(128) char pipelined_memory[];
  const Inbox<S> inbox(pipelined_memory, cluster_of(job));
  bool is_first = true;
  job.for_each_tile([&](const TileTask& task) {
    if (!is_first) __syncthreads();
    is_first = false;
    compute_tile(task, pipelined_memory + inbox.bytes(), inbox);
  });
}

// No task may be deeper than `depth`: a short range of K takes less shared memory.
template <class S, class Job>
void launch_pipelined(const Context& context, int64_t blocks, const Job& job,
                      int64_t depth = INT32_MAX) {
  const int cluster = cluster_of(job);
  require(cluster <= (S::kIsLarge ? 1 : kMaxCluster), "a cluster that the tile has room for");
  launch<pipelined_kernel<S, Job>>(
      context, {blocks, S::kThreads, S::shared_bytes(depth, cluster), cluster}, job);
}

}  // namespace hpc::sm80
