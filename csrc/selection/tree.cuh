// The levels of a slice's tree, each read as a sequence of keys.
#pragma once

#include <cstdint>
#include <type_traits>

#include "device/order.cuh"
#include "device/pack.cuh"
#include "selection/slice.cuh"

namespace hpc {

__host__ __device__ inline int64_t level_size(const TreeShape& shape, int level) {
  return ((shape.span - 1) >> (level * shape.log_fan_out)) + 1;
}

// Where a level from 1 up starts. Levels are padded to whole packs, as in planning.py.
__device__ __forceinline__ uint32_t* level_keys(const BlockTopKParams& params, int64_t slice,
                                                int level) {
  uint32_t* keys = params.trees + slice * params.shape.stride;
#pragma unroll 1
  for (int lower = 1; lower < level; ++lower) keys += (level_size(params.shape, lower) + 3) & ~3;
  return keys;
}

// A slice of floats, or stored keys when T is uint32_t. Positions count from the 16-byte boundary
// at or before the first element, so that rows at any alignment are read in whole packs.
template <class T>
class Level {
 public:
  __device__ __forceinline__ Level(const T* data, int64_t step, int64_t size, bool largest)
      : data_(data), step_(step), size_(size), order_(largest) {}

  __device__ __forceinline__ int64_t index_at(int64_t position) const {
    const int lead = reinterpret_cast<uintptr_t>(data_) / sizeof(T) % kPackSize<T>;
    return position - (step_ == 1 ? lead : 0);
  }

  // `first` is index_at(a multiple of kCount). What lies outside the level becomes kNoKey.
  template <int kCount>
  __device__ __forceinline__ void load(int64_t first, uint32_t (&keys)[kCount]) const {
    constexpr int kPack = kPackSize<T>;
    if (step_ == 1 && first >= 0 && first + kCount <= size_) {
#pragma unroll
      for (int i = 0; i < kCount; i += kPack) {
        const auto pack = Pack<T>::load(data_ + first + i);
#pragma unroll
        for (int j = 0; j < kPack; ++j) {
          if constexpr (kStored) {
            keys[i + j] = pack.words[j];
          } else {
            keys[i + j] = order_.key(pack[j]);
          }
        }
      }
      return;
    }
    const int begin = first < 0 ? static_cast<int>(-first) : 0;
    const int end = static_cast<int>(max(min(size_ - first, int64_t{kCount}), int64_t{0}));
    const T* address = data_ + first * step_;
    T loaded[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i, address += step_) {
      loaded[i] = i >= begin && i < end ? *address : T{};
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if constexpr (kStored) {
        keys[i] = loaded[i];
      } else {
        keys[i] = i >= begin && i < end ? order_.key(static_cast<float>(loaded[i])) : kNoKey;
      }
    }
  }

 private:
  static constexpr bool kStored = std::is_same_v<T, uint32_t>;

  const T* data_;
  int64_t step_;
  int64_t size_;
  Order order_;
};

template <class T>
__device__ __forceinline__ Level<T> input_level(const TopK& problem, const Slice<T>& slice) {
  return {slice.input(), problem.slices.step, problem.slices.width, problem.largest};
}

__device__ __forceinline__ Level<uint32_t> stored_level(const BlockTopKParams& params,
                                                        int64_t slice, int level) {
  return {level_keys(params, slice, level), 1, level_size(params.shape, level), true};
}

}  // namespace hpc
