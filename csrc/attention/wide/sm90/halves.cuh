// Two blocks of a cluster each have half of a deep head's columns, and swap their shares of the
// sums.
#pragma once

#include <cuda/ptx>

#include "attention/sm90/roles.cuh"

namespace hpc::attention::wide {

// For one warpgroup with kValues sums a thread. Each warp deals with its twin alone. Two inboxes
// need no word that they are free: a twin cannot be two swaps ahead.
template <int kValues>
class Halves {
  using Barrier = cutlass::arch::ClusterTransactionBarrier;
  static constexpr int kWarps = 4, kQuads = kValues / 4;

 public:
  // At the same address in both blocks.
  struct Shared {
    float4 inboxes[2][kWarps][kQuads][kWarpSize];
    uint64_t arrived[2][kWarps];

    // For the whole block. A barrier of the cluster must follow.
    __device__ __forceinline__ void prepare() {
      if (threadIdx.x < 2 * kWarps) {
        Barrier::init(&arrived[threadIdx.x / kWarps][threadIdx.x % kWarps], 1);
        cutlass::arch::fence_barrier_init();
      }
    }
  };

  // Both blocks get the same bits.
  __device__ __forceinline__ void add(Shared& shared, int warp, float (&first)[kValues / 2],
                                      float (&second)[kValues / 2]) {
    const auto quad = [&](int i) {
      return (2 * i < kQuads ? first : second) + 4 * i % (kValues / 2);
    };
    uint64_t* arrived = &shared.arrived[swaps_ % 2][warp];
    float4* inbox = &shared.inboxes[swaps_ % 2][warp][0][threadIdx.x % kWarpSize];
    if (sm90::leads_warp()) Barrier::arrive_and_expect_tx(arrived, sizeof(shared.inboxes[0][0]));
    float4* outbox = of_twin(inbox);
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      uint32_t words[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) words[j] = __float_as_uint(quad(i)[j]);
      cuda::ptx::st_async(reinterpret_cast<uint32_t*>(outbox + i * kWarpSize), words,
                          of_twin(arrived));
    }
    Barrier::wait(arrived, swaps_++ / 2 % 2);
    asm volatile("" ::: "memory");
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const float4 other = inbox[i * kWarpSize];
      quad(i)[0] += other.x, quad(i)[1] += other.y, quad(i)[2] += other.z, quad(i)[3] += other.w;
    }
  }

 private:
  template <class T>
  static __device__ __forceinline__ T* of_twin(T* address) {
    return static_cast<T*>(__cluster_map_shared_rank(address, cute::block_rank_in_cluster() ^ 1));
  }

  unsigned swaps_ = 0;
};

}  // namespace hpc::attention::wide
