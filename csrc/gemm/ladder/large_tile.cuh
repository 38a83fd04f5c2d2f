// The way in and the way out for the steps whose threads hold many sums.
#pragma once

#include "gemm/ladder/sum.cuh"

namespace hpc::ladder {

template <class T>
constexpr int kTileDepth = 4 * kPackSize<T>;

// Unrolled, so that arrays indexed by `visit(i, j)` stay in registers.
template <int kDown, int kAcross, class Visit>
__device__ __forceinline__ void for_grid(Visit visit) {
#pragma unroll
  for (int i = 0; i < kDown * kAcross; ++i) visit(i / kAcross, i % kAcross);
}

// Carries kRows x kTileDepth values from a factor to shared memory, in packs that lie as the factor
// does: along K, or across rows. A tile takes them by `put(row, k, k_major, pack)`.
template <class T, int kRows, int kThreads>
class PackCopy {
  static constexpr int kSize = kPackSize<T>, kDepth = kTileDepth<T>;
  static constexpr int kCount = kRows * kDepth / kSize / kThreads;

 public:
  __device__ explicit PackCopy(const Factor<T>& factor)
      : factor_(factor), k_major_(factor.is_k_major()) {
    const int64_t inner = k_major_ ? factor.k_stride : factor.row_stride;
    const int64_t outer = k_major_ ? factor.row_stride : factor.k_stride;
    const bool aligned = (reinterpret_cast<uintptr_t>(factor.data) | outer * sizeof(T)) % 16 == 0;
    whole_depth_ = inner == 1 && aligned && factor.rows >= kRows ? factor.depth : 0;
    const int offset = threadIdx.x * kSize;
    row_ = k_major_ ? offset / kDepth : offset % kRows;
    k_ = k_major_ ? offset % kDepth : offset / kRows;
    next_ = factor.address(row_, k_);
    pack_stride_ = factor.address(row(1), k(1)) - next_;
  }

  // Takes the tiles in order.
  __device__ __forceinline__ void load(int first_k) {
    if (first_k + kDepth <= whole_depth_) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const T* address = next_ + i * pack_stride_;
        packs_[i] = bits_as<Pack<T>>(__ldca(reinterpret_cast<const uint4*>(address)));
      }
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) packs_[i] = gather(factor_, row(i), first_k + k(i));
    }
    next_ += kDepth * factor_.k_stride;
  }

  template <class Tile>
  __device__ __forceinline__ void store(Tile& tile) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) tile.put(row(i), k(i), k_major_, packs_[i]);
  }

 private:
  __device__ int row(int i) const { return row_ + (k_major_ ? i * kThreads * kSize / kDepth : 0); }
  __device__ int k(int i) const { return k_ + (k_major_ ? 0 : i * kThreads * kSize / kRows); }

  // At an edge, or at odd strides.
  static __device__ __noinline__ Pack<T> gather(Factor<T> factor, int row, int k) {
    return Pack<T>::from([&](int j) {
      return factor.is_k_major() ? factor.or_zero(row, k + j) : factor.or_zero(row + j, k);
    });
  }

  Factor<T> factor_;
  bool k_major_;
  int whole_depth_, row_, k_;
  const T* next_;
  int64_t pack_stride_;
  Pack<T> packs_[kCount];
};

// Finished sums pass through shared memory, so that the output's stores are coalesced.
template <int kRows, int kColumns>
struct alignas(32) SumTile {
  static constexpr int kStride = kColumns + 8;
  float values[kRows][kStride];

  // `deposit()` fills the tile, once the block is done with what lay in its place.
  template <int kThreads, class T, class Deposit>
  __device__ __forceinline__ void write(const Share<T>& share, Deposit deposit) {
    __syncthreads();
    deposit();
    __syncthreads();
    const int column = threadIdx.x % kColumns;
#pragma unroll 4
    for (int row = threadIdx.x / kColumns; row < kRows; row += kThreads / kColumns) {
      share.write(row, column, values[row][column]);
    }
  }
};

}  // namespace hpc::ladder
