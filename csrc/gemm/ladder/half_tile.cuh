// A tile for the tensor cores, which multiply 16-bit values. An fp32 value is the sum of three bf16
// parts, each in a plane of its own.
#pragma once

#include "gemm/ladder/large_tile.cuh"
#include "tile/fp32_split.cuh"

namespace hpc::ladder {

// The side of the squares that the tensor cores multiply.
constexpr int kFragment = 16;

template <class T>
using Half = std::conditional_t<sizeof(T) == 4, bf16, T>;
template <class T>
constexpr int kPlanes = sizeof(T) == 4 ? kSplitParts : 1;

// Keeps the factor's major order. A pack of padding on each line avoids bank conflicts.
template <class T, int kRows>
struct alignas(32) HalfTile {
  Half<T> planes[kPlanes<T>][kRows * (kTileDepth<T> + 8)];

  static __device__ int stride(bool k_major) { return (k_major ? kTileDepth<T> : kRows) + 8; }
  static __device__ int offset(int row, int k, bool k_major) {
    return k_major ? row * stride(true) + k : k * stride(false) + row;
  }

  __device__ void put(int row, int k, bool k_major, const Pack<T>& pack) {
    const int place = offset(row, k, k_major);
    if constexpr (sizeof(T) == 2) {
      pack.store(planes[0] + place);
    } else {
      const SplitPair first = split_pair(pack[0], pack[1]), second = split_pair(pack[2], pack[3]);
#pragma unroll
      for (int i = 0; i < kSplitParts; ++i) {
        Pack<bf16, 4>{first.parts[i], second.parts[i]}.store(planes[i] + place);
      }
    }
  }
};

// Calls `multiply(a_plane, b_plane)` for each pair that counts.
template <class T, class Multiply>
__device__ __forceinline__ void for_plane_pairs(Multiply multiply) {
  if constexpr (sizeof(T) == 2) {
    multiply(0, 0);
  } else {
#pragma unroll
    for (int i = 0; i < kSplitTerms; ++i) multiply(split_term(i).a, split_term(i).b);
  }
}

template <class T>
__device__ __forceinline__ float sum_of_planes(float settled, float recent) {
  return sizeof(T) == 4 ? unscaled(settled + recent) : recent;
}

}  // namespace hpc::ladder
