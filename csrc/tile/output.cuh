// The last part of every epilogue: the activation, and the stores to a matrix of any width.
#pragma once

#include "device/activation.cuh"
#include "device/pack.cuh"
#include "tile/params.h"

namespace hpc {

// Where a thread's pack goes, and how far the matrix reaches from there (maybe not at all).
struct OutputPlace {
  int64_t offset;
  int width, rows_left, columns_left;

  static __device__ __forceinline__ OutputPlace at(const ProductSize& size, int batch, int row,
                                                   int column) {
    return {(int64_t{batch} * size.m + row) * size.n + column, size.n, size.m - row,
            size.n - column};
  }

  __device__ __forceinline__ OutputPlace moved(int rows, int columns = 0) const {
    return {offset + int64_t{width} * rows + columns, width, rows_left - rows,
            columns_left - columns};
  }

  __device__ __forceinline__ bool is_inside() const { return rows_left > 0 && columns_left > 0; }

  // For rows of whole packs. Given a plain assignment, the compiler splits the store in four.
  template <class T>
  __device__ __forceinline__ void store_whole(void* matrix, const Pack<T>& pack,
                                              bool wanted = true) const {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %5, 0;\n"
        "@p st.global.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"l"(static_cast<T*>(matrix) + offset),
        "r"(pack.words[0]), "r"(pack.words[1]), "r"(pack.words[2]), "r"(pack.words[3]),
        "r"(int{wanted && is_inside()}));
  }

  template <class T>
  __device__ __forceinline__ void store(void* matrix, const Pack<T>& pack) const {
    if (width % kPackSize<T> == 0) return store_whole(matrix, pack);
#pragma unroll
    for (int j = 0; j < kPackSize<T>; ++j) {
      const uint16_t bits = pack.words[j / 2] >> (j % 2 * 16);
      if (rows_left > 0 && j < columns_left) static_cast<T*>(matrix)[offset + j] = bits_as<T>(bits);
    }
  }
};

// The activation sees rounded sums, as it does after torch's own product.
template <Activation kKind, class T>
__device__ __forceinline__ Pack<T> activated(const Pack<T>& pack) {
  if constexpr (kKind == Activation::kNone) return pack;
  return Pack<T>::from([&](int j) { return activate<kKind, T>(pack[j]); });
}

// For any epilogue and width. The second pack lies `row_step` rows below the first.
template <class T>
__device__ __forceinline__ void activate_and_store(const Epilogue& epilogue,
                                                   const OutputPlace& place, int row_step,
                                                   Pack<T> first, Pack<T> second) {
  const auto store = [&](void* matrix) {
    place.store(matrix, first);
    place.moved(row_step).store(matrix, second);
  };
  if (epilogue.kept) store(epilogue.kept);
  with_activation(epilogue.activation, [&]<Activation kKind>() {
    first = activated<kKind>(first);
    second = activated<kKind>(second);
  });
  store(epilogue.out);
}

}  // namespace hpc
