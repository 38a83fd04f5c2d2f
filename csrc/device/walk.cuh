// From flat indices to byte offsets in a strided tensor, in 64 bits throughout.
#pragma once

#include "core/walk.h"
#include "device/pack.cuh"

namespace hpc {

// For __launch_bounds__. Left to itself (0), ptxas spills on sm_80 to fit one more block.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
constexpr int kLeastBlocks = 2;
#else
constexpr int kLeastBlocks = 0;
#endif

__device__ __forceinline__ uint64_t wraps_in(uint64_t index, const Wrap& wrap) {
  return __umul64hi(index, wrap.reciprocal) >> wrap.shift;
}

// The steps from `index` to the dimension's next wrap, or kNearSize if that is further.
__device__ __forceinline__ uint32_t until_wrap(const Wrap& wrap, uint64_t index) {
  return min((wraps_in(index, wrap) + 1) * wrap.size - index, uint64_t{kNearSize});
}

__device__ __forceinline__ int64_t offset_of(const Walk& walk, uint64_t index) {
  int64_t offset = index * walk.step;
#pragma unroll 1
  for (int dim = 0; dim < walk.wrap_count; ++dim) {
    index = wraps_in(index, walk.wraps[dim]);
    offset += index * walk.wraps[dim].jump;
  }
  return offset;
}

// The offsets of index, index + kSpacing, and so on. Only the first takes 64-bit divisions: the
// others are so near that the further wraps they have passed come from one 32-bit product.
template <int kSpacing, int kCount>
__device__ __forceinline__ void offsets_from(const Walk& walk, uint64_t index,
                                             int64_t (&offsets)[kCount]) {
  static_assert(kSpacing * (kCount - 1) < kNearSize);
  uint32_t ahead[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    ahead[i] = i * kSpacing;
    offsets[i] = i ? offsets[i - 1] + kSpacing * walk.step : index * walk.step;
  }
#pragma unroll 1
  for (int dim = 0; dim < walk.wrap_count; ++dim) {
    const Wrap& wrap = walk.wraps[dim];
    const uint64_t wraps = wraps_in(index, wrap);
    // A long dimension wraps once at most, as would one of kNearSize that ends at the same place.
    const uint32_t position = min(wrap.size, uint64_t{kNearSize}) - until_wrap(wrap, index);
    const int64_t jumped = wraps * wrap.jump;
    offsets[0] += jumped;
#pragma unroll
    for (int i = 1; i < kCount; ++i) {
      ahead[i] = (position + ahead[i]) * wrap.near_reciprocal >> kNearShift;
      offsets[i] += jumped + ahead[i] * wrap.jump;
    }
    index = wraps;
  }
}

template <class T>
__device__ __forceinline__ T* at_offset(void* data, int64_t bytes) {
  return reinterpret_cast<T*>(static_cast<char*>(data) + bytes);
}

template <class T>
__device__ __forceinline__ const T* at_offset(const void* data, int64_t bytes) {
  return reinterpret_cast<const T*>(static_cast<const char*>(data) + bytes);
}

// The unsigned integer that carries a T unchanged.
template <class T>
using BitsOf = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;

// A pack with its elements apart.
template <class T, int kSize>
struct Elements {
  BitsOf<T> values[kSize];
};

}  // namespace hpc
