// The last part of every epilogue: the activation, and stores that stay inside the matrix.
#pragma once

#include "device/activation.cuh"
#include "device/pack.cuh"
#include "tile/params.h"

namespace hpc {

// With no branch. Given a plain assignment, the compiler also splits the store in four.
template <class T>
__device__ __forceinline__ void store_if(bool condition, T* address, const Pack<T>& pack) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0;\n"
      "@p st.global.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"l"(address),
      "r"(pack.words[0]), "r"(pack.words[1]), "r"(pack.words[2]), "r"(pack.words[3]),
      "r"(int{condition}));
}

template <class T>
__device__ __forceinline__ void store_if(bool condition, T* address, uint16_t bits) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.b16 [%0], %1; }" ::"l"(address),
               "h"(bits), "r"(int{condition}));
}

// What a thread may store of a tile: some of the 16 rows from its first, and a range of columns.
struct OutputWindow {
  int64_t offset;  // Of that row's start in the tile.
  unsigned row_mask;
  int first_column, end_column;

  // Rows are counted from the thread's first.
  static __device__ __forceinline__ unsigned mask_of(int first_row, int end_row) {
    return ~0u << min(max(first_row, 0), 16) & ~(~0u << min(max(end_row, 0), 16));
  }

  __device__ __forceinline__ bool spans(int column, int columns) const {
    return (column >= first_column) & (column + columns <= end_column);
  }

  __device__ __forceinline__ bool holds(int row, int column) const {
    return (row_mask >> row & 1) & spans(column, 1);
  }
};

// Where a thread's pack goes, and how far the matrix reaches from there (maybe not at all).
struct OutputPlace {
  int64_t offset;
  int width, rows_left, columns_left;

  static __device__ __forceinline__ OutputPlace at(const ProductSize& size, int batch, int row,
                                                   int column) {
    return {(int64_t{batch} * size.m + row) * size.n + column, size.n, size.m - row,
            size.n - column};
  }

  __device__ __forceinline__ bool is_inside() const { return rows_left > 0 && columns_left > 0; }

  // For rows of whole packs.
  template <class T>
  __device__ __forceinline__ void store_whole(void* matrix, const Pack<T>& pack,
                                              bool wanted = true) const {
    store_if(wanted && is_inside(), static_cast<T*>(matrix) + offset, pack);
  }
};

// The activation sees rounded sums, as it does after torch's own product.
template <Activation kKind, class T, int kSize>
__device__ __forceinline__ Pack<T, kSize> activated(const Pack<T, kSize>& pack) {
  if constexpr (kKind == Activation::kNone) return pack;
  return Pack<T, kSize>::from([&](int j) { return activate<kKind, T>(pack[j]); });
}

}  // namespace hpc
