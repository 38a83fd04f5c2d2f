// Reduces a row, whether part of a warp holds it, a block, a cluster, or blocks all over the card.
//
// A statistic is a struct of up to kStatisticWords 32-bit fields, with
//   static Statistic identity();
//   static Statistic merge(Statistic, Statistic);
// Merges happen in a fixed order, so results repeat. A kernel that `launch_rows` starts reads:
//
//   RowShare<T, kPacks, kRagged> share(tiling);
//   RowReducer reducer(tiling, meeting);
//   await_prior_kernels();
//   share.load(x, packs);
//   const Statistic row = reducer.whole_row(share, [&] { return reducer.within_part(...); });
//   if (reducer.only_measures()) return;
//   ... share.store(...)
//
// All threads of a block make the same calls, those without a row too.
#pragma once

#include <cuda/ptx>

#include "core/launch.cuh"
#include "device/math.cuh"
#include "device/pack.cuh"
#include "device/row_tiling.h"

namespace hpc {

constexpr int kStatisticWords = 8;
constexpr int kMaxClusterBlocks = 8;

template <int kCount>
struct Sums {
  float values[kCount];

  static __device__ __forceinline__ Sums identity() { return {}; }
  static __device__ __forceinline__ Sums merge(Sums first, Sums second) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) first.values[i] += second.values[i];
    return first;
  }
};

// Room for any statistic.
struct alignas(16) StatisticSlot {
  uint32_t words[kStatisticWords];

  template <class Statistic>
  static __device__ __forceinline__ StatisticSlot of(const Statistic& statistic) {
    static_assert(sizeof(Statistic) % 4 == 0 && sizeof(Statistic) <= sizeof(StatisticSlot));
    StatisticSlot slot{};
    memcpy(slot.words, &statistic, sizeof(Statistic));
    return slot;
  }

  template <class Statistic>
  __device__ __forceinline__ Statistic as() const {
    uint32_t copy[sizeof(Statistic) / 4];  // memcpy alone would load single bytes.
#pragma unroll
    for (int i = 0; i < sizeof(Statistic) / 4; ++i) copy[i] = words[i];
    return bits_as<Statistic>(copy);
  }

  template <class Statistic>
  __device__ __forceinline__ void set(const Statistic& statistic) {
    const StatisticSlot source = of(statistic);
#pragma unroll
    for (int i = 0; i < sizeof(Statistic) / 4; ++i) words[i] = source.words[i];
  }
};

// Where the parts of rows meet under Exchange::kWorkspace. One launch measures, the next finishes.
struct RowMeeting {
  StatisticSlot* slots;  // [rows, parts]
  int filled;            // Of each row's slots: none in the launch that measures.
};

// Applies `shuffle` to each word.
template <class Statistic, class Shuffle>
__device__ __forceinline__ Statistic shuffled(const Statistic& statistic, Shuffle shuffle) {
  StatisticSlot slot = StatisticSlot::of(statistic);
#pragma unroll
  for (int i = 0; i < sizeof(Statistic) / 4; ++i) slot.words[i] = shuffle(slot.words[i]);
  return slot.as<Statistic>();
}

// Over each aligned run of `lanes` lanes, a power of two. The whole warp calls it.
template <class Statistic>
__device__ __forceinline__ Statistic merge_lanes(Statistic statistic, int lanes = kWarpSize) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    if (distance >= lanes) break;
    const auto swap = [&](uint32_t word) { return __shfl_xor_sync(kFullWarp, word, distance); };
    statistic = Statistic::merge(statistic, shuffled(statistic, swap));
  }
  return statistic;
}

// Every lane of the calling warp gets the same merge of `count` slots.
template <class Statistic>
__device__ __forceinline__ Statistic merge_slots(const StatisticSlot* slots, int count) {
  const int lane = threadIdx.x % kWarpSize;
  Statistic statistic = lane < count ? slots[lane].as<Statistic>() : Statistic::identity();
#pragma unroll 1
  for (int i = lane + kWarpSize; i < count; i += kWarpSize) {
    statistic = Statistic::merge(statistic, slots[i].as<Statistic>());
  }
#pragma unroll 1
  for (int distance = 1; distance < min(count, kWarpSize); distance *= 2) {
    const auto swap = [&](uint32_t word) { return __shfl_xor_sync(kFullWarp, word, distance); };
    statistic = Statistic::merge(statistic, shuffled(statistic, swap));
  }
  return shuffled(statistic, [](uint32_t word) { return __shfl_sync(kFullWarp, word, 0); });
}

class RowReducer {
 public:
  __device__ __forceinline__ RowReducer(const RowTiling& tiling, const RowMeeting& meeting)
      : tiling_(tiling), meeting_(meeting) {
    const unsigned warps = tiling.threads / kWarpSize;
    group_ = thread_quotient(threadIdx.x, tiling.threads);
    lanes_ = 1u << (32 - __clz(warps - 1));
    const unsigned warp = threadIdx.x % kWarpSize & (lanes_ - 1);
    source_ = warp < warps ? static_cast<int>(group_ * warps + warp) : -1;
#if __CUDA_ARCH__ >= 900
    if (tiling.exchange == Exchange::kCluster) {
      if (threadIdx.x == 0) {
        for (uint64_t& barrier : shared().arrived) cuda::ptx::mbarrier_init(&barrier, 1);
      }
      cuda::ptx::fence_mbarrier_init(cuda::ptx::sem_release, cuda::ptx::scope_cluster);
      cuda::ptx::barrier_cluster_arrive(cuda::ptx::sem_relaxed);
    }
#endif
  }

  // If so, `whole_row` gives nothing of use, and the kernel has no more to do for the row.
  __device__ __forceinline__ bool only_measures() const {
    return tiling_.exchange == Exchange::kWorkspace && meeting_.filled == 0;
  }

  // Merges over the threads that hold the same part of the same row, and tells them all. With
  // kOwnBarrier the rows of a block do not wait for each other, and may make different calls; the
  // kernel then takes all 16 barriers, which leaves room for four blocks on a multiprocessor.
  template <bool kOwnBarrier = false, class Statistic>
  __device__ __forceinline__ Statistic within_part(Statistic statistic) {
    const int threads = tiling_.threads;
    if (threads <= kWarpSize) return merge_lanes(statistic, threads);
    statistic = merge_lanes(statistic);

    // Turns alternate between two buffers, so one barrier for each is enough.
    StatisticSlot* slots = shared().warps[block_turn_++ % 2];
    if (threadIdx.x % kWarpSize == 0) slots[threadIdx.x / kWarpSize].set(statistic);
    if constexpr (kOwnBarrier) {
      asm volatile("bar.sync %0, %1;" ::"r"(group_ + 1), "r"(threads) : "memory");
    } else {
      __syncthreads();
    }
    return merge_lanes(source_ < 0 ? Statistic::identity() : slots[source_].as<Statistic>(),
                       lanes_);
  }

  // The row's statistic. `measure()` gives this part's, and must call `within_part` to get it.
  template <class Share, class Measure>
  __device__ __forceinline__ auto whole_row(const Share& share, Measure measure) {
    using Statistic = decltype(measure());
    const bool by_workspace = tiling_.exchange == Exchange::kWorkspace;
    const StatisticSlot* slots;
    int count;
    if (by_workspace && meeting_.filled > 0) {
      slots = meeting_.slots + share.row * tiling_.parts;
      count = meeting_.filled;
    } else {
      const Statistic own = measure();
      if (tiling_.exchange == Exchange::kNone) return own;
      if (by_workspace) {
        const int64_t slot = share.row * tiling_.parts + share.part;
        if (threadIdx.x == 0) meeting_.slots[slot] = StatisticSlot::of(own);
        return own;
      }
      slots = gather_in_cluster(StatisticSlot::of(own), share.part);
      count = tiling_.parts;
    }
    return merge_slots<Statistic>(slots, count);
  }

 private:
  struct Shared {
    StatisticSlot warps[2][kWarpSize];
    StatisticSlot blocks[2][kMaxClusterBlocks];
    uint64_t arrived[2];
  };

  static __device__ __forceinline__ Shared& shared() {
    __shared__ Shared memory;
    return memory;
  }

  // Each block writes into all the others' shared memory. A cluster barrier in its place would
  // also wait for the previous row's stores. No block gets two turns ahead, since it needs a
  // message that each of the others sends only after the barrier in `within_part`.
  __device__ __forceinline__ const StatisticSlot* gather_in_cluster(StatisticSlot own, int part) {
    const unsigned turn = cluster_turn_++;
    StatisticSlot* slots = shared().blocks[turn % 2];
#if __CUDA_ARCH__ >= 900
    namespace ptx = cuda::ptx;
    uint64_t* arrived = &shared().arrived[turn % 2];
    if (turn == 0) ptx::barrier_cluster_wait();
    if (threadIdx.x == 0) {
      ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, arrived,
                                     tiling_.parts * sizeof(StatisticSlot));
    }
    if (threadIdx.x < tiling_.parts) {
      const auto remote = [](auto* address) {
        return static_cast<decltype(address)>(__cluster_map_shared_rank(address, threadIdx.x));
      };
#pragma unroll
      for (int i = 0; i < kStatisticWords; i += 4) {
        const uint32_t words[4] = {own.words[i], own.words[i + 1], own.words[i + 2],
                                   own.words[i + 3]};
        ptx::st_async(remote(slots[part].words + i), words, remote(arrived));
      }
    }
    while (!ptx::mbarrier_try_wait_parity(arrived, turn / 2 % 2)) {
    }
#endif
    return slots;
  }

  const RowTiling& tiling_;
  const RowMeeting& meeting_;
  unsigned group_;  // Which of the block's rows this thread has.
  unsigned lanes_;  // It takes this many to merge the warps of a row,
  int source_;      // and this one reads that warp's statistic, if any.
  unsigned block_turn_ = 0, cluster_turn_ = 0;
};

// Leaves the merge of all a row's slots in its first. A block takes a row.
template <class Statistic>
__global__ void __launch_bounds__(kWarpSize* kWarpSize)
    merge_parts_kernel(StatisticSlot* slots, int parts) {
  __shared__ StatisticSlot warps[kWarpSize];
  await_prior_kernels();
  slots += int64_t{blockIdx.x} * parts;
  const int warp = threadIdx.x / kWarpSize, each = ceil_div(parts, kWarpSize);
  const Statistic some =
      merge_slots<Statistic>(slots + warp * each, min(each, parts - warp * each));
  if (threadIdx.x % kWarpSize == 0) warps[warp] = StatisticSlot::of(some);
  __syncthreads();
  const Statistic all = merge_slots<Statistic>(warps, kWarpSize);
  if (threadIdx.x == 0) *slots = StatisticSlot::of(all);
}

// Runs `kKernel(params, meeting)` on `teams` teams of blocks: once, or twice if the parts meet in
// the workspace, whose first `exchange_bytes` they use.
template <auto kKernel, class Statistic, class Params>
void launch_rows(const Context& context, const RowTiling& tiling, int64_t teams, void* workspace,
                 const Params& params, int shared_bytes = 0) {
  // With more, each part merging all the others would cost more than its own columns.
  constexpr int kMostPartsToMerge = 128;
  const int cluster = tiling.exchange == Exchange::kCluster ? tiling.parts : 1;
  const LaunchShape shape{teams * tiling.parts, tiling.block_threads, shared_bytes, cluster};
  RowMeeting meeting{static_cast<StatisticSlot*>(workspace), 0};
  launch<kKernel>(context, shape, params, meeting);
  if (tiling.exchange != Exchange::kWorkspace) return;

  meeting.filled = tiling.parts;
  if (tiling.parts > kMostPartsToMerge) {
    launch<merge_parts_kernel<Statistic>>(context, {tiling.rows, kWarpSize * kWarpSize},
                                          meeting.slots, tiling.parts);
    meeting.filled = 1;
  }
  launch<kKernel>(context, shape, params, meeting);
}

}  // namespace hpc
