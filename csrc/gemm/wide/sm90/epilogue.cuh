// Stores a warp's 16 rows of fp32 sums, in pieces of 32 columns. A piece passes through shared
// memory, which turns the tensor cores' layout into runs along the output's rows, swapped or not.
#pragma once

#include <cute/arch/util.hpp>

#include "gemm/wide/sm90/output.cuh"

namespace hpc::sm90 {

// Volatile, so that the compiler does not pick a piece's registers through local memory.
__device__ __forceinline__ void store_shared(float* pair, float first, float second) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(cute::cast_smem_ptr_to_uint(pair)),
               "f"(first), "f"(second)
               : "memory");
}

class alignas(16) WidePiece {
 public:
  static constexpr int kRows = 16, kColumns = 32, kFragments = kColumns / 8;
  static constexpr int kValues = kRows * kColumns / kWarpSize;

  // Swizzled, so that neither fragments, rows nor columns meet in a bank.
  __device__ __forceinline__ float& at(int row, int column) {
    return values_[row * kColumns + (column ^ ((row ^ row >> 2) & 3) * 8)];
  }

  __device__ __forceinline__ void put(int fragment, const float4& sums) {
    store_shared(pair(fragment, 0), sums.x, sums.y);
    store_shared(pair(fragment, 1), sums.z, sums.w);
  }

  __device__ __forceinline__ float4 get(int fragment) {
    const float *upper = pair(fragment, 0), *lower = pair(fragment, 1);
    return {upper[0], upper[1], lower[0], lower[1]};
  }

 private:
  __device__ __forceinline__ float* pair(int fragment, int half) {
    const int lane = threadIdx.x % kWarpSize;
    return &at(lane / 4 + 8 * half, 8 * fragment + lane % 4 * 2);
  }

  float values_[kRows * kColumns];
};

template <int kTileN>
class WideWarpEpilogue {
  using Piece = WidePiece;
  static constexpr int kPieces = kTileN / Piece::kColumns;

 public:
  __device__ WideWarpEpilogue(const WideOutput& output, Piece& piece, int warp)
      : output_(output), piece_(piece), first_row_(warp * Piece::kRows) {}

  // `amend(piece, row, column)` may change a piece's fragments, which start there in the tile.
  template <class Amend>
  __device__ __forceinline__ void store(const float (&sums)[kTileN / 2], const Window& window,
                                        int partial, Amend amend) {
    if (partial < 0 && output_.epilogue.residual.data) prefetch_residual(window);
    const auto stage = [&](int piece) {
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kPieces * Piece::kFragments; ++i) {
        if (i / Piece::kFragments != piece) continue;
        const float* values = &sums[4 * i];
        piece_.put(i % Piece::kFragments, {values[0], values[1], values[2], values[3]});
      }
      amend(piece_, first_row_, piece * Piece::kColumns);
      __syncwarp();
    };
    const int columns_left =
        output_.swapped ? output_.rows - window.row : output_.columns - window.column;
    const int pieces = min(kPieces, ceil_div(columns_left, Piece::kColumns));
#pragma unroll 1
    for (int piece = 0; piece < pieces; ++piece) {
      stage(piece);
      if (output_.packed) {
        drain<4>(window, partial, piece, 0);
      } else {
#pragma unroll 1
        for (int first = 0; first < Piece::kValues; first += 2 * kCombPacks) {
          drain<1>(window, partial, piece, first);
        }
      }
    }
  }

 private:
  static constexpr int kCombPacks = 4;

  static __device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }

  // Takes the thread's packs from the `first` on.
  template <int kSize>
  __device__ __forceinline__ void drain(const Window& window, int partial, int piece, int first) {
    constexpr int kCount = kSize == 1 ? 2 * kCombPacks : kCombPacks;
    float sums[kSize * kCount];
    int row, column, row_step;  // In the window.
    const auto read = [&]<bool kSwapped>() {
      constexpr int kLanes = (kSwapped ? Piece::kRows : Piece::kColumns) / kSize;
      row_step = kWarpSize / kLanes;
      row = lane() / kLanes + first * row_step;
      column = lane() % kLanes * kSize;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const int line = row + i * row_step;
        const auto pack =
            kSwapped ? Pack<float, kSize>::from([&](int j) { return piece_.at(column + j, line); })
                     : Pack<float, kSize>::load(&piece_.at(line, column));
#pragma unroll
        for (int j = 0; j < kSize; ++j) sums[i * kSize + j] = pack[j];
      }
      (kSwapped ? column : row) += first_row_;
      (kSwapped ? row : column) += piece * Piece::kColumns;
    };
    output_.swapped ? read.template operator()<true>() : read.template operator()<false>();
    const auto comb = output_.comb<kSize, kCount>(window, row, column, row_step);
    if (partial < 0) return output_.finish(comb, sums);
    float* tile = output_.partials + partial * output_.tile_size;
    comb.store(tile + row * output_.tile_columns + column, output_.tile_columns, sums);
  }

  // Into L2, so that only the first piece waits for memory.
  __device__ __forceinline__ void prefetch_residual(const Window& window) const {
    const bool swapped = output_.swapped;
#pragma unroll 1
    for (int i = lane(); i < (swapped ? kTileN : kTileN / 2); i += kWarpSize) {
      const int row = window.row + (swapped ? i : first_row_ + i % Piece::kRows);
      const int column =
          window.column + (swapped ? first_row_ : i / Piece::kRows * Piece::kColumns);
      if (row >= output_.rows || column >= output_.columns) continue;
      asm volatile(
          "prefetch.global.L2 [%0];" ::"l"(output_.residual_at(window.batch, row, column)));
    }
  }

  const WideOutput& output_;
  Piece& piece_;
  const int first_row_;
};

}  // namespace hpc::sm90
