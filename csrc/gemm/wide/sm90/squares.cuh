// Threads' access to 32 x 32 squares of fp32 values, laid out as the loader leaves them.
#pragma once

#include <cute/arch/util.hpp>

#include "device/pack.cuh"
#include "gemm/wide/sm90/wide.h"

namespace hpc::sm90 {

constexpr int kFloatSide = kBoxBytes / sizeof(float);
constexpr int kFloatSquareBytes = kFloatSide * kBoxBytes;

// The offset of a value in a stack of squares. Flipping a bit of `along` flips one of the offset.
__device__ __forceinline__ uint32_t swizzled(uint32_t line, uint32_t along) {
  return line * kBoxBytes + ((along ^ line % 8 * 4) * sizeof(float));
}

__device__ __forceinline__ float load_shared(uint32_t address) {
  float value;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(address) : "memory");
  return value;
}

// A line of a K-major tile that a thread writes, for the tensor cores, in eight chunks.
struct TileLine {
  uint32_t first_chunk;

  static __device__ __forceinline__ TileLine of(uint32_t square) {
    return {square + swizzled(threadIdx.x % kWarpSize, 0)};
  }

  __device__ __forceinline__ void store(int chunk, const uint32_t (&words)[4]) const {
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(first_chunk ^ chunk * 16),
                 "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
  }
};

// For a whole warp: lane l reads row l of a square, which may then be overwritten.
__device__ __forceinline__ void read_square(uint32_t square, bool k_major,
                                            float (&row)[kFloatSide]) {
  if (k_major) {
    const uint32_t first = TileLine::of(square).first_chunk;
#pragma unroll
    for (int k = 0; k < kFloatSide; k += 4) {
      asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                   : "=f"(row[k]), "=f"(row[k + 1]), "=f"(row[k + 2]), "=f"(row[k + 3])
                   : "r"(first ^ k * 4)
                   : "memory");
    }
  } else {
    const uint32_t first = square + swizzled(0, threadIdx.x % kWarpSize);
#pragma unroll
    for (int k = 0; k < kFloatSide; ++k) row[k] = load_shared((first ^ k % 8 * 16) + k * kBoxBytes);
  }
  __syncwarp();
}

// A warp's 16 rows of a tile, as TF32 instructions take them from registers. For each 8 of K, lane
// l has K = l % 4 of the rows l / 4 and l / 4 + 8, and then K = l % 4 + 4 of the same.
template <bool kKMajor>
class Fragments {
 public:
  static constexpr int kCount = kFloatSide / 8;
  float values[kCount][4];

  __device__ explicit Fragments(int warp) {
    const int lane = threadIdx.x % kWarpSize;
    offset_ = kKMajor ? swizzled(16 * warp + lane % 16, lane / 16 * 4)
                      : swizzled(warp / 2 * kFloatSide + lane % 4, warp % 2 * 16 + lane / 4);
  }

  __device__ __forceinline__ void load(uint32_t tile) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      float* quad = values[i];
      if constexpr (kKMajor) {
        asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=f"(quad[0]), "=f"(quad[1]), "=f"(quad[2]), "=f"(quad[3])
                     : "r"(tile + (offset_ ^ swizzled(0, 8 * i)))
                     : "memory");
      } else {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          quad[j] =
              load_shared(tile + (offset_ ^ swizzled(j / 2 * 4, j % 2 * 8)) + 8 * i * kBoxBytes);
        }
      }
    }
  }

 private:
  uint32_t offset_;
};

// One of kWarps warps that fetch a factor's tiles value by value, so with any strides and
// alignment. As with the copy engine, values past K are zeros, and rows past the edge may be
// anything.
template <int kWarps>
class Gatherer {
 public:
  __device__ __forceinline__ Gatherer(const WideFactor& factor, int warp, int batch, int row, int k)
      : factor_(factor), warp_(warp) {
    const Strided& values = factor.values;
    next_ = static_cast<const float*>(values.data) + batch * values.batch_stride +
            (row + (factor.k_major ? warp : lane())) * values.row_stride +
            (k + (factor.k_major ? lane() : warp)) * values.column_stride;
  }

  // Starts to fetch the next tile along K, of which `depth` is left.
  __device__ __forceinline__ void fetch(uint32_t tile, int rows, int depth) {
    const Strided& values = factor_.values;
    const bool k_major = factor_.k_major;
    const int64_t line_step = kWarps * (k_major ? values.row_stride : values.column_stride);
    const float* square = next_;
    uint32_t target = tile + swizzled(warp_, lane());
#pragma unroll 1
    for (; rows > 0; rows -= kFloatSide) {
      const int lines = lane() < (k_major ? depth : rows) ? (k_major ? rows : depth) - warp_ : 0;
      const float* source = square;
#pragma unroll
      for (int line = 0; line < kFloatSide; line += kWarps, source += line_step) {
        asm volatile(
            "{ .reg .pred p; setp.ge.s32 p, %2, %3;\n"
            "cp.async.ca.shared.global [%0], [%1], 4, p; }" ::"r"((target ^ line % 8 * 16) +
                                                                  line * kBoxBytes),
            "l"(source), "r"(line), "r"(lines)
            : "memory");
      }
      square += kFloatSide * values.row_stride;
      target += kFloatSquareBytes;
    }
    next_ += kFloatSide * values.column_stride;
  }

 private:
  static __device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }

  const WideFactor& factor_;
  const int warp_;
  const float* next_;
};

}  // namespace hpc::sm90
