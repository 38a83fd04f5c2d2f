// Rows of a 16-bit head in shared memory, swizzled for ldmatrix, and the copies that fill them.
#pragma once

#include "tile/sm80/instructions.cuh"

namespace hpc::attention::sm80 {

using namespace hpc::sm80;

// Padding takes more room than the swizzle, and fewer registers for addresses.
template <int kDepth, bool kPadded = false>
struct SharedRows {
  static_assert(kDepth % 32 == 0);
  static constexpr int kRowBytes = 2 * kDepth + kPadded * kPackBytes;
  // The packs of a row that trade places.
  static constexpr int kSpan = kDepth % 64 ? 4 : 8, kSpanBytes = kSpan * kPackBytes;

  uint32_t base;  // A multiple of 128.

  // `row` is a multiple of 8.
  __device__ __forceinline__ SharedRows from(int row) const { return {base + row * kRowBytes}; }

  // Of a pack in the row's first span.
  static __device__ __forceinline__ uint32_t offset(uint32_t row, uint32_t pack) {
    if constexpr (kPadded) return row * kRowBytes + pack * kPackBytes;
    return row * kRowBytes + (pack ^ row / (8 / kSpan) % kSpan) * kPackBytes;
  }

  // The address of what lies a multiple of 16 rows and columns on from an `offset` of pack 0 or 1.
  __device__ __forceinline__ uint32_t moved(uint32_t offset, int rows, int columns) const {
    if constexpr (kPadded) return base + offset + rows * kRowBytes + 2 * columns;
    return base + (offset ^ 2 * columns % kSpanBytes) + rows * kRowBytes +
           2 * columns / kSpanBytes * kSpanBytes;
  }

  // Starts copying kRows rows, as one of kThreads. Zeros stand for those past `rows`, and for the
  // columns past `depth`.
  template <int kRows, int kThreads, class T>
  __device__ __forceinline__ void fill(const T* first, int64_t stride, int rows, int depth,
                                       uint32_t thread = threadIdx.x) const {
    constexpr int kPass = kThreads / kSpan, kSpanColumns = kSpan * kPackSize<T>;
    const int row = thread / kSpan, column = thread % kSpan * kPackSize<T>;
    const T* source = first + row * stride + column;
#pragma unroll
    for (int i = 0; i < kRows; i += kPass, source += kPass * stride) {
      const uint32_t target = base + offset(row + i % 8, thread % kSpan) + i / 8 * 8 * kRowBytes;
#pragma unroll
      for (int j = 0; j < kDepth; j += kSpanColumns) {
        copy_pack(target + 2 * j, source + j, i < rows - row && j < depth - column,
                  i + kPass <= kRows || row < kRows - i);
      }
    }
  }
};

}  // namespace hpc::attention::sm80
