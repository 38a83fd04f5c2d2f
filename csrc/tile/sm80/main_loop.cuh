// Sums a tile of a product of two strided matrices.
#pragma once

#include "tile/sm80/loader.cuh"
#include "tile/sm80/ring.cuh"

namespace hpc::sm80 {

template <class S, bool kAKMajor, bool kBKMajor>
__device__ __forceinline__ auto main_loop(const TileTask& task, char* memory) {
  using A = Loader<S, TileLayout<typename S::Element, S::kRows, S::kDepth, kAKMajor>>;
  using B = Loader<S, TileLayout<typename S::Element, S::kColumns, S::kDepth, kBKMajor>>;
  const int steps = ceil_div<unsigned>(task.depth, S::kDepth), last_k = (steps - 1) * S::kDepth;
  return Ring<S, A, B>{steps, A(task.a, task.row, task.first_k, task.depth, last_k),
                       B(task.b, task.column, task.first_k, task.depth, last_k), memory};
}

}  // namespace hpc::sm80
