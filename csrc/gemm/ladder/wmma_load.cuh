// Loads a fragment for CUDA's warp-level interface.
#pragma once

#include <mma.h>

#include "gemm/ladder/half_tile.cuh"

namespace hpc::ladder {

namespace wmma = nvcuda::wmma;

// `Use` is wmma::matrix_a or wmma::matrix_b.
template <class Use, bool kKMajor, class T, int kRows>
__device__ __forceinline__ auto load_fragment(const HalfTile<T, kRows>& tile, int plane, int row,
                                              int k) {
  constexpr bool kIsLeft = std::is_same_v<Use, wmma::matrix_a>;
  using Order = std::conditional_t<kKMajor == kIsLeft, wmma::row_major, wmma::col_major>;
  wmma::fragment<Use, kFragment, kFragment, kFragment, Half<T>, Order> fragment;
  const Half<T>* corner = tile.planes[plane] + tile.offset(row, k, kKMajor);
  if constexpr (std::is_same_v<T, fp16>) {
    wmma::load_matrix_sync(fragment, corner, tile.stride(kKMajor));
  } else {
    // The same call in PTX. For bf16, nvcc omits `.shared`, and one load becomes four generic ones.
    uint32_t words[4];
#define HPC_LOAD(kind)                                                                \
  asm volatile("wmma.load." kind ".m16n16k16.shared.bf16 {%0, %1, %2, %3}, [%4], %5;" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])       \
               : "l"(__cvta_generic_to_shared(corner)), "r"(tile.stride(kKMajor))     \
               : "memory")
    if constexpr (kIsLeft && kKMajor) HPC_LOAD("a.sync.aligned.row");
    if constexpr (kIsLeft && !kKMajor) HPC_LOAD("a.sync.aligned.col");
    if constexpr (!kIsLeft && kKMajor) HPC_LOAD("b.sync.aligned.col");
    if constexpr (!kIsLeft && !kKMajor) HPC_LOAD("b.sync.aligned.row");
#undef HPC_LOAD
    fragment = bits_as<decltype(fragment)>(words);
  }
  return fragment;
}

}  // namespace hpc::ladder
