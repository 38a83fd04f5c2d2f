// Sorts a short list in shared memory by giving each entry its rank, so no padding is needed.
#pragma once

#include <cstdint>

namespace hpc {

// Sorts distinct entries, greatest first, and returns which of the two buffers holds the result.
// The caller puts a barrier after writing `entries`; this function ends with one.
__device__ __forceinline__ const uint64_t* block_sort(uint64_t* entries, uint64_t* spare,
                                                      int count) {
  // Within a first run, counting is quicker than merging: its loads do not wait for each other.
  constexpr int kFirstRun = 32;
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    const uint64_t own = entries[i];
    const int begin = i & -kFirstRun, end = min(begin + kFirstRun, count);
    int rank = begin;
#pragma unroll 8
    for (int other = begin; other < end; ++other) rank += entries[other] > own;
    spare[rank] = own;
  }
  __syncthreads();

  uint64_t *from = spare, *to = entries;
  for (int run = kFirstRun; run < count; run *= 2) {
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      const uint64_t own = from[i];
      const int partner = (i & -run) ^ run;
      const int partner_size = min(run, count - partner);
      int greater = 0;
      for (int jump = run; jump > 0; jump /= 2) {
        const int probe = greater + jump;
        if (probe <= partner_size && from[partner + probe - 1] > own) greater = probe;
      }
      to[(i & ~run) + greater] = own;
    }
    __syncthreads();
    uint64_t* const merged = to;
    to = from;
    from = merged;
  }
  return from;
}

}  // namespace hpc
