// A tile for the tensor cores, which multiply 16-bit values. An fp32 value is the sum of three bf16
// parts, each in a plane of its own.
#pragma once

#include "gemm/ladder/large_tile.cuh"

namespace hpc::ladder {

// The side of the squares that the tensor cores multiply.
constexpr int kFragment = 16;

template <class T>
using Half = std::conditional_t<sizeof(T) == 4, bf16, T>;
template <class T>
constexpr int kPlanes = sizeof(T) == 4 ? 3 : 1;

// Keeps the factor's major order. A pack of padding on each line avoids bank conflicts.
template <class T, int kRows>
struct alignas(32) HalfTile {
  Half<T> planes[kPlanes<T>][kRows * (kTileDepth<T> + 8)];

  static __device__ int stride(bool k_major) { return (k_major ? kTileDepth<T> : kRows) + 8; }
  static __device__ int offset(int row, int k, bool k_major) {
    return k_major ? row * stride(true) + k : k * stride(false) + row;
  }

  __device__ void put(int row, int k, bool k_major, Pack<T> rest) {
#pragma unroll
    for (Half<T>* plane : planes) {
      if constexpr (sizeof(T) == 2) {
        rest.store(plane + offset(row, k, k_major));
      } else {
        const auto part = Pack<bf16, 4>::from([&](int j) { return rest[j]; });
        part.store(plane + offset(row, k, k_major));
        rest = Pack<T>::from([&](int j) { return rest[j] - part[j]; });
      }
    }
  }
};

// Calls `multiply(a_plane, b_plane)` for the pairs that fp32 can notice, the smallest first.
template <class T, class Multiply>
__device__ __forceinline__ void for_plane_pairs(Multiply multiply) {
#pragma unroll
  for (int rank = kPlanes<T> - 1; rank >= 0; --rank) {
#pragma unroll
    for (int plane = 0; plane <= rank; ++plane) multiply(plane, rank - plane);
  }
}

}  // namespace hpc::ladder
