// A block's filters on their way into its threads, and their gradients on the way out.
#pragma once

#include "conv/depthwise/sliding/strip.cuh"
#include "tile/sm80/instructions.cuh"

namespace hpc::conv::depthwise {

// Every thread of the block must call both functions, each of which overwrites `scratch`.
template <class S>
struct BlockChannels {
  using T = S::T;
  int first, count, part;

  __device__ BlockChannels(const Task& task, const Strips& tiling) {
    const unsigned size = tiling.lanes * S::kChannels, groups = gridDim.x / tiling.parts;
    part = blockIdx.x / groups;
    first = (blockIdx.x - part * groups) * size;
    count = min(size, task.pass.filters - first);
  }

  static __device__ int taps(const Task& task) {
    return S::Rows::kTaps > 1 ? S::kTaps : task.pass.columns.taps;
  }

  // Through shared memory, since each lane's own loads would touch a line of their own.
  __device__ __forceinline__ void load_weights(const Task& task, int lane, T* scratch,
                                               S::PerTap& weights) const {
    const int size = taps(task), own = min(lane * S::kChannels, count - S::kChannels);
    const T* stored = static_cast<const T*>(task.filter.weight) + first * size;
    const T* bias = static_cast<const T*>(task.filter.bias);
#pragma unroll
    for (int c = 0; c < S::kChannels; ++c) {
      weights[S::kTaps][c] = S::kFuses && bias ? static_cast<float>(bias[first + own + c]) : 0.0f;
    }
    // Whole packs around the weights, so that one round of loads brings them all.
    const int skipped = reinterpret_cast<uintptr_t>(stored) % 16 / sizeof(T);
    for (int i = threadIdx.x * kPackSize<T>; i < skipped + count * size;
         i += blockDim.x * kPackSize<T>) {
      sm80::copy_pack(sm80::shared_address(scratch + i), stored - skipped + i);
    }
    sm80::close_copy_group();
    sm80::await_copy_groups<0>();
    __syncthreads();
    const int step = task.pass.transposed ? -1 : 1;
    const T* start = scratch + skipped + own * size + (step < 0 ? size - 1 : 0);
#pragma unroll
    for (int i = 0; i < S::kTaps * S::kChannels; ++i) {
      const int tap = i % S::kTaps, c = i / S::kTaps;
      weights[tap][c] = tap < size ? static_cast<float>(start[c * size + tap * step]) : 0.0f;
    }
    __syncthreads();
  }

  // Adds up, in a fixed order, the sums of the `members` threads that have the same lane.
  __device__ __forceinline__ void store_sums(const Task& task, int lane, int member, int members,
                                             float* scratch, const S::PerTap& sums) const {
    const int size = taps(task) + 1, columns = count * size, pitch = columns | 1;
    __syncthreads();
    if (member < members && lane * S::kChannels < count) {
      float* own = scratch + member * pitch + lane * S::kChannels * size;
#pragma unroll
      for (int c = 0; c < S::kChannels; ++c) {
#pragma unroll
        for (int tap = 0; tap < S::kTaps; ++tap) {
          if (tap < size - 1) own[c * size + tap] = sums[tap][c];
        }
        own[c * size + size - 1] = sums[S::kTaps][c];
      }
    }
    __syncthreads();
    for (int column = threadIdx.x; column < columns; column += blockDim.x) {
      float total = 0;
#pragma unroll 4
      for (int other = 0; other < members; ++other) total += scratch[other * pitch + column];
      task.partials(part, first)[column] = total;
    }
  }
};

}  // namespace hpc::conv::depthwise
