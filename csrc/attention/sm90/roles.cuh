// What the warps of a warp-specialised block do alike.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "attention/sm90/heads.cuh"
#include "tile/sm90/pipeline.cuh"

namespace hpc::attention::sm90 {

using hpc::sm90::Pipeline;
using hpc::sm90::PipelineBarriers;

// The most that a block may have, but for a kilobyte of barriers and descriptions.
constexpr int kTileRoom = 226 * 1024;

// A shuffled value is known to be the same in the whole warp, and is kept rather than redone.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kFullWarp, value, 0); }

// Always the same lane. A test of the lane's number would make the code after it count as
// divergent.
__device__ __forceinline__ bool leads_warp() { return cute::elect_one_sync(); }

template <class Shared>
__device__ __forceinline__ Shared& block_memory() {
  extern __shared__ __align__(1024) char attention_shared[];
  const uint32_t base = uniform(cute::cast_smem_ptr_to_uint(attention_shared));
  return *static_cast<Shared*>(__cvta_shared_to_generic(base));
}

// For a whole warp.
__device__ __forceinline__ void release(Pipeline& ring) {
  ring.advance();
  ring.release_previous();
}

// For one thread: fills the ring's stage with a tile of each source, or only marks it full if there
// is none. `place(source)` locates a tile. One that must wait long is brought into L2 meanwhile.
template <int kSources, int kSlabs, int kRows, class Place>
__device__ __forceinline__ void feed(Pipeline& ring, char* stage, const HeadsMap* sources,
                                     bool exists, bool prefetches, Place place) {
  constexpr int kSlabBytes = kRows * kBoxBytes;
#pragma unroll 1
  for (int i = 0; exists && prefetches && i < kSources * kSlabs; ++i) {
    sources[i / kSlabs].prefetch(i % kSlabs * kSlabColumns, place(sources[i / kSlabs]));
  }
  uint64_t* full = ring.acquire(exists ? kSources * kSlabs * kSlabBytes : 0);
  if (!exists) return;
#pragma unroll
  for (int i = 0; i < kSources * kSlabs; ++i) {
    sources[i / kSlabs].load(stage + i * kSlabBytes, full, i % kSlabs * kSlabColumns,
                             place(sources[i / kSlabs]));
  }
}

// Warpgroups start their products in turn, so that one's arithmetic meets the others' products.
template <int kGroups>
class Turns {
 public:
  __device__ explicit Turns(int group) : group_(group) {
    if (group == kGroups - 1) pass();
  }

  __device__ __forceinline__ void await() const {
    asm volatile("bar.sync %0, 256;" ::"r"(1 + group_) : "memory");
  }

  __device__ __forceinline__ void pass() const {
    asm volatile("bar.arrive %0, 256;" ::"r"(group_ == kGroups - 1 ? 1 : group_ + 2) : "memory");
  }

 private:
  const int group_;
};

}  // namespace hpc::attention::sm90
