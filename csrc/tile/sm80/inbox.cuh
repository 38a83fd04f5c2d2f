// On Hopper, lets the blocks of a cluster add up their sums of one tile. Warp w of every block
// sends its quads to warp w of the block with rank w % size. A sender does not wait, so this costs
// one trip between multiprocessors, where barriers around remote loads would cost three.
#pragma once

#include "tile/sm80/shape.cuh"

namespace hpc::sm80 {

#if __CUDA_ARCH__ >= 900
constexpr bool kHasClusters = true;
#else
constexpr bool kHasClusters = false;
#endif

template <class S>
class Inbox {
  static constexpr int kSlotBytes = kWarpSize * kPackBytes, kSenderBytes = S::kPasses * kSlotBytes;

 public:
  // `size` is a power of two. For all threads, once in a kernel.
  __device__ __forceinline__ Inbox(char* memory, int size) : memory_(memory), size_(size) {
    if (!is_used()) return;
    if (threadIdx.x % kWarpSize == 0) {
      asm volatile(
          "mbarrier.init.shared::cta.b64 [%0], 1;\n"
          "mbarrier.arrive.expect_tx.relaxed.cta.shared::cta.b64 _, [%0], %1;\n"
          "fence.mbarrier_init.release.cluster;" ::"r"(barrier()),
          "r"(size * kSenderBytes)
          : "memory");
    }
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
  }

  __device__ __forceinline__ bool is_used() const {
    return kHasClusters && !S::kIsLarge && size_ > 1;
  }

  // For all threads, before any of them sends.
  __device__ __forceinline__ void await_other_blocks() const {
    if (is_used()) asm volatile("barrier.cluster.wait;" ::: "memory");
  }

  // For a whole warp. Sends quad(pass) for each pass, and returns whether this block receives them.
  template <class Quad>
  __device__ __forceinline__ bool exchange(Quad quad) const {
    const int rank = blockIdx.x & (size_ - 1), receiver = S::warp() & (size_ - 1);
    const uint32_t target = in_block(receiver, shared_address(slot(rank, 0)));
    const uint32_t remote_barrier = in_block(receiver, barrier());
#pragma unroll
    for (int pass = 0; pass < S::kPasses; ++pass) {
      const float4 sums = quad(pass);
      asm volatile(
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 "
          "[%0], {%1, %2, %3, %4}, [%5];" ::"r"(target + pass * kSlotBytes),
          "f"(sums.x), "f"(sums.y), "f"(sums.z), "f"(sums.w), "r"(remote_barrier)
          : "memory");
    }
    if (rank != receiver) return false;
    asm volatile(
        "{ .reg .pred done; again:\n"
        "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], 0;\n"
        "@!done bra again; }" ::"r"(barrier())
        : "memory");
    return true;
  }

  __device__ __forceinline__ int size() const { return size_; }

  __device__ __forceinline__ const float4* slot(int sender, int pass) const {
    const int first_sender = S::warp() & -size_;
    return reinterpret_cast<const float4*>(memory_ + S::kInboxBarrierBytes) +
           ((first_sender + sender) * S::kPasses + pass) * kWarpSize + threadIdx.x % kWarpSize;
  }

 private:
  __device__ __forceinline__ uint32_t barrier() const {
    return shared_address(memory_) + S::warp() * sizeof(uint64_t);
  }

  static __device__ __forceinline__ uint32_t in_block(int rank, uint32_t address) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
    return address;
  }

  char* memory_;
  int size_;
};

}  // namespace hpc::sm80
