// Short vectors that move in one memory instruction, and their conversion to and from fp32.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "core/dtype.h"

namespace hpc {

constexpr int kWarpSize = 32;
constexpr unsigned kFullWarp = 0xffffffffu;

// The elements in 16 bytes, the widest access that a thread has.
template <class T>
constexpr int kPackSize = 16 / sizeof(T);

template <class To, class From>
__device__ __forceinline__ To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Two 16-bit values in one register, the first in the low half.
template <class T>
__device__ __forceinline__ uint32_t pack_pair(float first, float second) {
  if constexpr (std::is_same_v<T, bf16>) {
    return bits_as<uint32_t>(__floats2bfloat162_rn(first, second));
  } else {
    return bits_as<uint32_t>(__floats2half2_rn(first, second));
  }
}

template <class T>
__device__ __forceinline__ float2 unpack_pair(uint32_t pair) {
  if constexpr (std::is_same_v<T, bf16>) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
  } else {
    return __half22float2(bits_as<__half2>(pair));
  }
}

// Held as whole registers: an array of 16-bit values would take one register for each.
template <class T, int kSize = kPackSize<T>>
struct alignas(sizeof(T) * kSize < 16 ? sizeof(T) * kSize : 16) Pack {
  static constexpr bool kPaired = sizeof(T) == 2 && kSize % 2 == 0;
  std::conditional_t<kPaired, uint32_t, T> words[kPaired ? kSize / 2 : kSize];

  // The address must have the pack's alignment.
  static __device__ __forceinline__ Pack load(const T* address) {
    return *reinterpret_cast<const Pack*>(address);
  }

  __device__ __forceinline__ void store(T* address) const {
    *reinterpret_cast<Pack*>(address) = *this;
  }

  // Rounds `value(index)` to T for each index.
  template <class Value>
  static __device__ __forceinline__ Pack from(Value value) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < kSize; i += 1 + kPaired) {
      if constexpr (kPaired) {
        pack.words[i / 2] = pack_pair<T>(value(i), value(i + 1));
      } else {
        pack.words[i] = static_cast<T>(value(i));
      }
    }
    return pack;
  }

  // The index must be known at compile time, as in an unrolled loop, or the pack leaves registers.
  __device__ __forceinline__ float operator[](int index) const {
    if constexpr (kPaired) {
      const float2 pair = unpack_pair<T>(words[index / 2]);
      return index % 2 ? pair.y : pair.x;
    } else {
      return static_cast<float>(words[index]);
    }
  }
};

// In fp32, rounded once.
template <class T, int kSize>
__device__ __forceinline__ Pack<T, kSize> operator+(const Pack<T, kSize>& a,
                                                    const Pack<T, kSize>& b) {
  return Pack<T, kSize>::from([&](int i) { return a[i] + b[i]; });
}

}  // namespace hpc
