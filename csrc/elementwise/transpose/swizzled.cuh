// The fast transpose: every access, global or shared, moves 16 bytes.
//
// A thread loads a square whose rows are packs and turns it in registers. Shared memory then only
// hands whole packs to the threads that store them. Padding would waste a pack for each row and
// still collide, so a pack's place in its row is XORed with the number of its square instead.
#pragma once

#include "elementwise/transpose/tile.cuh"

namespace hpc::elementwise {

// Pack `column` of the turned square.
template <class T>
__device__ __forceinline__ uint4 turned(const uint4 (&square)[kPackSize<T>], int column) {
  const auto word = [&](int row, int index) {
    const uint4& pack = square[row];
    return index == 0 ? pack.x : index == 1 ? pack.y : index == 2 ? pack.z : pack.w;
  };
  const auto gathered = [&](int i) {
    if constexpr (sizeof(T) == 4) {
      return word(i, column);
    } else {
      return __byte_perm(word(2 * i, column / 2), word(2 * i + 1, column / 2),
                         column % 2 ? 0x7632 : 0x5410);
    }
  };
  return {gathered(0), gathered(1), gathered(2), gathered(3)};
}

// A tile is kSquares x kSquares squares. All sizes, strides and addresses are whole packs.
template <class T, int kSquares>
__global__ void __launch_bounds__(kSquares* kSquares, kLeastBlocks)
    transpose_swizzled(const __grid_constant__ TransposePlan plan, void* target,
                       const void* source) {
  constexpr int kSize = kPackSize<T>;
  __shared__ uint4 staged[kSquares * kSize][kSquares];
  const Tile<T> tile(plan, target, source);
  const int slow = threadIdx.x / kSquares, fast = threadIdx.x % kSquares;
  await_prior_kernels();

  if (slow * kSize < tile.rows && fast * kSize < tile.columns) {
    const T* corner = tile.source + slow * kSize * plan.source_row_stride + fast * kSize;
    uint4 square[kSize];
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      square[i] = *reinterpret_cast<const uint4*>(corner + i * plan.source_row_stride);
    }
#pragma unroll
    for (int i = 0; i < kSize; ++i) staged[fast * kSize + i][slow ^ fast] = turned<T>(square, i);
  }
  __syncthreads();
  if (slow * kSize < tile.columns && fast * kSize < tile.rows) {
    T* corner = tile.target + slow * kSize * plan.target_stride + fast * kSize;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      *reinterpret_cast<uint4*>(corner + i * plan.target_stride) =
          staged[slow * kSize + i][slow ^ fast];
    }
  }
}

}  // namespace hpc::elementwise
