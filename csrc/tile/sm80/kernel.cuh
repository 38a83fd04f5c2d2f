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

// Calls body<kAKMajor, kBKMajor>().
template <class Body>
__device__ __forceinline__ void with_major_orders(const TileTask& task, Body body) {
  if (task.a.k_major) {
    if (task.b.k_major) return body.template operator()<true, true>();
    return body.template operator()<true, false>();
  }
  if (task.b.k_major) return body.template operator()<false, true>();
  body.template operator()<false, false>();
}

template <class S>
__device__ __forceinline__ void compute_tile(const TileTask& task, char* memory,
                                             const Inbox<S>& inbox) {
  WarpProduct<S> product;
  const auto sum = [&](auto meanwhile) {
    with_major_orders(task, [&]<bool kAKMajor, bool kBKMajor>() {
      auto loop = main_loop<S, kAKMajor, kBKMajor>(task, memory);
      inbox.await_other_blocks();
      loop.start();
      meanwhile();
      loop.finish(product);
    });
  };
  // A large tile's main loop has no registers to spare for the epilogue's.
  if constexpr (S::kIsLarge) sum([] {});
  StagedSums<S> sums(task, memory);
  TileEpilogue<S> epilogue(task, sums);
  epilogue.prefetch_residual();
  if constexpr (S::kIsLarge) {
    epilogue.load_bias();
  } else {
    sum([&] { epilogue.load_bias(); });
  }
  sums.write(product);
  sums.settle(task);
  epilogue.finish(inbox);
}

template <class S, class Job>
__global__ void __launch_bounds__(S::kThreads, S::kCut.blocks)
    pipelined_kernel(const __grid_constant__ Job job, int inbox_offset) {
  extern __shared__ __align__(128) char pipelined_memory[];
  const Inbox<S> inbox(pipelined_memory + inbox_offset, cluster_of(job));
  bool is_first = true;
  job.for_each_tile([&](const TileTask& task) {
    if (!is_first) __syncthreads();
    is_first = false;
    compute_tile(task, pipelined_memory, inbox);
  });
}

// No task may be deeper than `depth`: a short range of K takes less shared memory.
template <class S, class Job>
void launch_pipelined(const Context& context, int64_t blocks, const Job& job,
                      int64_t depth = INT32_MAX) {
  const int cluster = cluster_of(job);
  require(cluster <= (S::kIsLarge ? 1 : kMaxCluster), "a cluster that the tile has room for");
  const int own_bytes = S::shared_bytes(depth), inbox_bytes = cluster > 1 ? S::kInboxBytes : 0;
  launch<pipelined_kernel<S, Job>>(context, {blocks, S::kThreads, own_bytes + inbox_bytes, cluster},
                                   job, own_bytes);
}

}  // namespace hpc::sm80
