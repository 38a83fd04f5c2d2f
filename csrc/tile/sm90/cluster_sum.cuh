// Adds up the fp32 tiles that the blocks of a cluster hold in their shared memory. Each block owns
// a share of the tile's lines, and the others send theirs to its inbox: reading a neighbour's
// memory is several times slower. Sums are in the order of the ranks, so results repeat.
//
// All threads of all blocks go through
//   ClusterSum cluster(...);
//   cluster.open();      // Once the inbox is free.
//   ...write the block's own tile...
//   cluster.exchange();
//   cluster.sum(quad);   // Any of the block's own lines.
//
// A cluster of one block needs nothing of Hopper.
#pragma once

#include <cstdint>
#include <cuda/ptx>
#include <type_traits>

#include "device/math.cuh"

namespace hpc {

template <class Quad>
  requires std::is_same_v<Quad, float4> || std::is_same_v<Quad, uint4>
__device__ __forceinline__ void operator+=(Quad& sum, const Quad& term) {
  sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
}

// At the same addresses in every block.
struct ClusterSumMemory {
  float4* tile;
  float4* inbox;  // Room for (size - 1) * ceil_div(lines, size) lines.
  uint64_t* arrived;
};

class ClusterSum {
 public:
  __device__ __forceinline__ ClusterSum(const ClusterSumMemory& memory, int size, int rank,
                                        int lines, int line_quads)
      : memory_(memory), size_(size), rank_(rank), quads_(lines * line_quads) {
    const int share = thread_quotient(lines + size - 1, size);
    share_quads_ = share * line_quads;
    first_line_ = rank * share;
    own_lines_ = max(min(share, lines - first_line_), 0);
#if __CUDA_ARCH__ >= 900
    namespace ptx = cuda::ptx;
    if (size > 1 && threadIdx.x == 0) {
      ptx::mbarrier_init(memory.arrived, 1);
      ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared,
                                     memory.arrived,
                                     (size - 1) * own_lines_ * line_quads * sizeof(float4));
      ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
    }
#endif
  }

  __device__ __forceinline__ int first_line() const { return first_line_; }
  __device__ __forceinline__ int own_lines() const { return own_lines_; }

  __device__ __forceinline__ void open() const {
#if __CUDA_ARCH__ >= 900
    if (size_ > 1) cuda::ptx::barrier_cluster_arrive(cuda::ptx::sem_relaxed);
#endif
  }

  __device__ __forceinline__ void exchange() const {
#if __CUDA_ARCH__ >= 900
    namespace ptx = cuda::ptx;
    if (size_ > 1) {
      __syncthreads();
      ptx::barrier_cluster_wait();
      send();
      while (!ptx::mbarrier_try_wait_parity(ptx::sem_acquire, ptx::scope_cluster, memory_.arrived,
                                            0)) {
      }
      return;
    }
#endif
    __syncthreads();
  }

  // `quads` count from the block's first line. The tiles may as well hold integers.
  template <int kCount, class Quad>
  __device__ __forceinline__ void sum(const int (&quads)[kCount], Quad (&sums)[kCount]) const {
    constexpr int kRanks = kCount == 1 ? 4 : 1;
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] = share_of<Quad>(0)[quads[i]];
#pragma unroll 1
    for (int first = 1; first < size_; first += kRanks) {
      Quad terms[kRanks * kCount] = {};
#pragma unroll
      for (int i = 0; i < kRanks * kCount; ++i) {
        const int rank = first + i / kCount;
        if (i < kCount || rank < size_) terms[i] = share_of<Quad>(rank)[quads[i % kCount]];
      }
#pragma unroll
      for (int i = 0; i < kRanks * kCount; ++i) sums[i % kCount] += terms[i];
    }
  }

 private:
  __device__ __forceinline__ float4* slot(int sender, int owner) const {
    return memory_.inbox + (sender - (sender > owner)) * share_quads_;
  }

  template <class Quad>
  __device__ __forceinline__ const Quad* share_of(int sender) const {
    return reinterpret_cast<Quad*>(sender == rank_ ? memory_.tile + rank_ * share_quads_
                                                   : slot(sender, rank_));
  }

#if __CUDA_ARCH__ >= 900
  template <class T>
  static __device__ __forceinline__ T* in_block(T* address, int rank) {
    return static_cast<T*>(__cluster_map_shared_rank(address, rank));
  }

  // The values leave from registers, so a sender need not outlive them. Bulk copies are no faster.
  __device__ __forceinline__ void send() const {
#pragma unroll 2
    for (int quad = threadIdx.x; quad < quads_; quad += blockDim.x) {
      const int owner = thread_quotient(quad, share_quads_);
      const uint4 bits = reinterpret_cast<const uint4*>(memory_.tile)[quad];
      const uint32_t words[4] = {bits.x, bits.y, bits.z, bits.w};
      auto* place = reinterpret_cast<uint32_t*>(slot(rank_, owner) + quad - owner * share_quads_);
      if (owner != rank_) {
        cuda::ptx::st_async(in_block(place, owner), words, in_block(memory_.arrived, owner));
      }
    }
  }
#endif

  ClusterSumMemory memory_;
  int size_, rank_, quads_, share_quads_, first_line_, own_lines_;
};

}  // namespace hpc
