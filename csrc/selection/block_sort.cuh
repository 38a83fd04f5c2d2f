// Sorts a short list in shared memory by giving each entry its rank, run by run.
#pragma once

#include <cstdint>

#include "device/pack.cuh"

namespace hpc {

// Within a first run, counting is quicker than merging: its loads do not wait for each other.
constexpr int kFirstRun = 32;

__host__ __device__ constexpr int whole_runs(int count) {
  return (count + kFirstRun - 1) & -kFirstRun;
}

// Entries are distinct and above zero. `buffers` has 2 * whole_runs(count) of them, and is aligned
// to 16 bytes. Every thread of the block calls each method.
template <class Entry>
class BlockSort {
 public:
  // A barrier must follow, as it must the writes to entries().
  __device__ __forceinline__ BlockSort(Entry* buffers, int count)
      : buffers_(buffers), count_(count), padded_(whole_runs(count)) {
    const int pad = count + threadIdx.x;
    if (pad < padded_) buffers[pad] = buffers[padded_ + pad] = 0;
  }

  __device__ __forceinline__ Entry* entries() const { return buffers_; }

  // Returns the entries, greatest first, after a barrier.
  __device__ __forceinline__ const Entry* sort() const {
    Entry *from = buffers_, *to = buffers_ + padded_;
#pragma unroll 1
    for (int i = threadIdx.x; i < count_; i += blockDim.x) {
      const int begin = i & -kFirstRun;
      to[begin + count_greater(from + begin, from[i])] = from[i];
    }
    __syncthreads();
#pragma unroll 1
    for (int run = kFirstRun; run < count_; run *= 2) {
      Entry* const merged = to;
      to = from;
      from = merged;
#pragma unroll 1
      for (int i = threadIdx.x; i < count_; i += blockDim.x) {
        const Entry own = from[i];
        const int partner = (i & -run) ^ run;
        to[(i & ~run) + search(from + partner, min(run, padded_ - partner), run, own)] = own;
      }
      __syncthreads();
    }
    return to;
  }

 private:
  static __device__ __forceinline__ int count_greater(const Entry* run, Entry own) {
    int greater = 0;
#pragma unroll
    for (int i = 0; i < kFirstRun; i += kPackSize<Entry>) {
      const auto pack = Pack<Entry>::load(run + i);
#pragma unroll
      for (const Entry other : pack.words) greater += other > own;
    }
    return greater;
  }

  // The same count in a sorted run, whose size is a multiple of kFirstRun and at most `limit`.
  static __device__ __forceinline__ int search(const Entry* run, int size, int limit, Entry own) {
    int greater = 0;
#pragma unroll 1
    for (int jump = limit; jump >= kFirstRun; jump /= 2) {
      if (greater + jump <= size && run[greater + jump - 1] > own) greater += jump;
    }
    if (greater >= size) return greater;
    const Entry* rest = run + greater;
#pragma unroll
    for (int jump = kFirstRun / 2; jump > 0; jump /= 2) {
      if (rest[jump - 1] > own) rest += jump;
    }
    return static_cast<int>(rest - run);
  }

  Entry* buffers_;
  int count_;
  int padded_;
};

}  // namespace hpc
