// The last part of every epilogue: the activation, and the stores to a matrix of any width.
#pragma once

#include "device/activation.cuh"
#include "device/pack.cuh"
#include "tile/params.h"

namespace hpc {

// Where a thread's first pack goes, and how far the matrix reaches from there (maybe not at all).
struct OutputPlace {
  int64_t offset;
  int rows_left, columns_left;

  static __device__ __forceinline__ OutputPlace at(const ProductSize& size, int batch, int row,
                                                   int column) {
    return {(int64_t{batch} * size.m + row) * size.n + column, size.m - row, size.n - column};
  }

  __device__ __forceinline__ OutputPlace moved(int width, int rows, int columns) const {
    return {offset + int64_t{width} * rows + columns, rows_left - rows, columns_left - columns};
  }
};

// The packs lie one below another, kRowStep rows apart.
template <int kRowStep, class T, int kPacks>
__device__ __forceinline__ void store_packs(void* matrix, int width, const OutputPlace& place,
                                            const Pack<T> (&packs)[kPacks]) {
  T* first = static_cast<T*>(matrix) + place.offset;
  if (width % kPackSize<T> == 0) {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      if (i * kRowStep < place.rows_left && place.columns_left > 0) {
        packs[i].store(first + int64_t{width} * (i * kRowStep));
      }
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
#pragma unroll
    for (int j = 0; j < kPackSize<T>; ++j) {
      const uint16_t bits = packs[i].words[j / 2] >> (j % 2 * 16);
      if (i * kRowStep < place.rows_left && j < place.columns_left) {
        first[int64_t{width} * (i * kRowStep) + j] = bits_as<T>(bits);
      }
    }
  }
}

// The activation sees rounded sums, as it does after torch's own product.
template <int kRowStep, class T, int kPacks>
__device__ __forceinline__ void activate_and_store(const Epilogue& epilogue, int width,
                                                   const OutputPlace& place,
                                                   Pack<T> (&packs)[kPacks]) {
  if (epilogue.kept) store_packs<kRowStep>(epilogue.kept, width, place, packs);
  with_activation(epilogue.activation, [&]<Activation kKind>() {
    if constexpr (kKind != Activation::kNone) {
#pragma unroll
      for (Pack<T>& pack : packs) {
        pack = Pack<T>::from([&](int j) { return activate<kKind, T>(pack[j]); });
      }
    }
  });
  store_packs<kRowStep>(epilogue.out, width, place, packs);
}

}  // namespace hpc
