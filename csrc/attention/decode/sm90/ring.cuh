// The stages through which the feeders hand rounds of keys to the warps that attend.
//
// A round is kChunks plain copies of dense rows for each side, and each chunk is followed by one
// pack of padding. A warp takes two rows of every chunk, which so lie in different banks.
#pragma once

#include <cuda/ptx>

#include "attention/decode/parts.cuh"

namespace hpc::attention::decode {

namespace ptx = cuda::ptx;

constexpr int kChunks = 8, kMaxStages = 4;

// What a stage holds. A hand's first round of a key head comes with the queries.
struct alignas(16) Notice {
  enum Flag {
    kHasRound = 1,
    kCloses = 2,       // The round is the hand's last of this key head.
    kBegunBefore = 4,  // The key head, by the hand `opener`.
    kGoesOn = 8,
    kIsLast = 16,
  };
  int flags, key;
  Range seen;
  int batch, head, keys, opener;
};

struct RingHead {
  uint64_t filled[kMaxStages], emptied[kMaxStages];
  Notice notices[kMaxStages];
};

// Offsets in bytes. A stage is keys, values and queries. At a key head's end it takes the parts.
struct RingLayout {
  int chunk_keys, row_bytes[2], chunk_pitch[2], values, queries, stage_bytes;
  int lengths, bytes;
};

struct StreamJob : Job {
  RingLayout ring;
};

// Each warp has its own place in the ring. A feeder stays at one stage.
class Ring {
 public:
  __device__ __forceinline__ Ring(const StreamJob& job, char* shared, int index = 0)
      : job_(job), head_(*reinterpret_cast<RingHead*>(shared)), index_(index) {}

  // Before a barrier.
  __device__ __forceinline__ void prepare() const {
    if (threadIdx.x < kMaxStages) {
      ptx::mbarrier_init(&head_.filled[threadIdx.x], 1);
      ptx::mbarrier_init(&head_.emptied[threadIdx.x], uint32_t(job_.shape.warps));
      ptx::fence_proxy_async(ptx::space_shared);
    }
  }

  __device__ __forceinline__ char* stage() const {
    return reinterpret_cast<char*>(&head_ + 1) + index_ * job_.ring.stage_bytes;
  }

  __device__ __forceinline__ void await_room() const { await(head_.emptied, parity_ ^ 1); }

  __device__ __forceinline__ void copy(int offset, const void* source, int bytes) const {
    ptx::cp_async_bulk(ptx::space_cluster, ptx::space_global, stage() + offset, source,
                       uint32_t(bytes), &head_.filled[index_]);
  }

  // `bytes` are those that this lane has had copied.
  __device__ __forceinline__ void publish(const Notice& notice, int bytes) {
    const uint32_t all = __reduce_add_sync(kFullWarp, bytes);
    if (threadIdx.x % kWarpSize == 0) {
      head_.notices[index_] = notice;
      ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared,
                                     &head_.filled[index_], all);
    }
    parity_ ^= 1;
  }

  __device__ __forceinline__ const Notice& await_notice() const {
    await(head_.filled, parity_);
    return head_.notices[index_];
  }

  __device__ __forceinline__ void release() {
    __syncwarp();
    if (threadIdx.x % kWarpSize == 0) ptx::mbarrier_arrive(&head_.emptied[index_]);
    if (++index_ == job_.shape.stages) index_ = 0, parity_ ^= 1;
  }

 private:
  __device__ __forceinline__ void await(uint64_t* barriers, uint32_t parity) const {
    while (!ptx::mbarrier_try_wait_parity(barriers + index_, parity)) continue;
  }

  const StreamJob& job_;
  RingHead& head_;
  int index_;
  uint32_t parity_ = 0;
};

}  // namespace hpc::attention::decode
