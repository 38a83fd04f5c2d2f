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
      : data_(data), step_(step), size_(size), largest_(largest), order_(largest) {}

  __device__ __forceinline__ int64_t index_at(int64_t position) const {
    const int lead = reinterpret_cast<uintptr_t>(data_) / sizeof(T) % kPackSize<T>;
    return position - (step_ == 1 ? lead : 0);
  }

  // `first` is index_at(a multiple of kCount). What lies outside the level becomes kNoKey.
  template <int kCount>
  __device__ __forceinline__ void load(int64_t first, uint32_t (&keys)[kCount]) const {
    constexpr int kPack = kPackSize<T>;
    if (is_whole(first, kCount)) {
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
    // Places outside read an element inside: loads under many predicates wait for each other.
    const int64_t start = min(max(first, int64_t{0}), size_ - 1);
    const int begin = static_cast<int>(max(start - first, int64_t{-kCount}));
    const int count = static_cast<int>(min(size_ - start, int64_t{kCount}));
    const T* nearest = data_ + start * step_;
    T loaded[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      loaded[i] = nearest[min(static_cast<uint32_t>(i - begin), count - 1u) * step_];
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const bool inside = static_cast<uint32_t>(i - begin) < count;
      keys[i] = key_of(loaded[i]) & (inside ? ~kNoKey : kNoKey);
    }
  }

  // The greatest of the keys that `load` would give.
  template <int kCount>
  __device__ __forceinline__ uint32_t best(int64_t first) const {
    if (is_whole(first, kCount)) return best_of_whole<kCount>(first);
    uint32_t best = kNoKey;
#pragma unroll 1
    for (int offset = 0; offset < kCount; offset += 8)
      best = max(best, best_key<8>(first + offset));
    return best;
  }

 private:
  static constexpr bool kStored = std::is_same_v<T, uint32_t>;

  __device__ __forceinline__ uint32_t key_of(T element) const {
    if constexpr (kStored) {
      return element;
    } else {
      return order_.key(static_cast<float>(element));
    }
  }

  __device__ __forceinline__ bool is_whole(int64_t first, int count) const {
    return step_ == 1 && first >= 0 && first + count <= size_;
  }

  template <int kCount>
  __device__ __forceinline__ uint32_t best_key(int64_t first) const {
    uint32_t keys[kCount], best = kNoKey;
    load(first, keys);
#pragma unroll
    for (const uint32_t key : keys) best = max(best, key);
    return best;
  }

  // A key for each 16-bit value would cost more than reading it, so pairs are compared as they are.
  template <int kCount>
  __device__ __forceinline__ uint32_t best_of_whole(int64_t first) const {
    if constexpr (sizeof(T) == 2) {
      using Pair = std::conditional_t<std::is_same_v<T, bf16>, __nv_bfloat162, __half2>;
      const auto pack = Pack<T, kCount>::load(data_ + first);
      Pair highest = bits_as<Pair>(pack.words[0]), lowest = highest;
#pragma unroll
      for (int i = 1; i < kCount / 2; ++i) {
        // NaN ranks above all, so it wins a maximum and loses a minimum.
        highest = __hmax2_nan(highest, bits_as<Pair>(pack.words[i]));
        lowest = __hmin2(lowest, bits_as<Pair>(pack.words[i]));
      }
      const float2 pair = unpack_pair<T>(bits_as<uint32_t>(largest_ ? highest : lowest));
      return max(order_.key(pair.x), order_.key(pair.y));
    } else {
      return best_key<kCount>(first);
    }
  }

  const T* data_;
  int64_t step_;
  int64_t size_;
  bool largest_;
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
