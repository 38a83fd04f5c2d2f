// Adds up the fp32 tiles that the blocks of a cluster hold at one address of their shared memory.
// Any thread may sum any quad of values, and the order is that of the ranks, so results repeat.
//
//   ...write the block's own tile...
//   const ClusterSum cluster(size);  // All threads of all blocks, here and in `leave`.
//   cluster.sum(quads, sums);
//   cluster.leave();
//
// A cluster of one block needs nothing of Hopper.
#pragma once

#include <cstdint>

namespace hpc {

__device__ __forceinline__ void operator+=(float4& sum, const float4& term) {
  sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
}

class ClusterSum {
 public:
  // Waits until every tile is written.
  __device__ __forceinline__ explicit ClusterSum(int size) : size_(size) {
    if (is_alone()) {
      __syncthreads();
    } else {
      __syncwarp();
      asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
    }
  }

  // `quads` point into the block's own tile.
  template <int kCount>
  __device__ __forceinline__ void sum(const float4* const (&quads)[kCount],
                                      float4 (&sums)[kCount]) const {
    constexpr int kRanks = kLoadsInFlight / kCount;
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] = is_alone() ? *quads[i] : float4{};
    if (is_alone()) return;
#pragma unroll 1
    for (int first = 0; first < size_; first += kRanks) {
      float4 terms[kLoadsInFlight] = {};
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        if (first + i / kCount < size_) terms[i] = load(quads[i % kCount], first + i / kCount);
      }
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) sums[i % kCount] += terms[i];
    }
  }

  // Keeps the block's tile until the others have read it. The thread's own sums must have been
  // used by now: nothing else orders their loads, since a release would wait for the stores too.
  __device__ __forceinline__ void leave() const {
    if (is_alone()) return;
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::
                     : "memory");
  }

 private:
  static constexpr int kLoadsInFlight = 8;

  __device__ __forceinline__ bool is_alone() const {
#if __CUDA_ARCH__ >= 900
    return size_ == 1;
#else
    return true;
#endif
  }

  static __device__ __forceinline__ float4 load(const float4* own, int rank) {
    float4 quad;
    asm volatile(
        "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %4, %5;\n"
        "ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [remote]; }"
        : "=f"(quad.x), "=f"(quad.y), "=f"(quad.z), "=f"(quad.w)
        : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(own))), "r"(rank)
        : "memory");
    return quad;
  }

  int size_;
};

}  // namespace hpc
