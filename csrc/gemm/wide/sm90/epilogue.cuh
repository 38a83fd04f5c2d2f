// Stores a warp's 16 rows of fp32 sums, in pieces of 32 columns. A piece passes through shared
// memory, which turns the tensor cores' layout into runs along the output's rows, swapped or not.
#pragma once

#include <cute/arch/util.hpp>

#include "gemm/wide/sm90/output.cuh"
#include "tile/sm90/loader.cuh"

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
  __device__ __forceinline__ float& at(unsigned row, unsigned column) {
    return values_[row * kColumns + (column ^ ((row ^ row >> 2) & 3) * 8)];
  }

  __device__ __forceinline__ void put(int lane, int fragment, const float4& sums) {
    store_shared(pair(lane, fragment, 0), sums.x, sums.y);
    store_shared(pair(lane, fragment, 1), sums.z, sums.w);
  }

  __device__ __forceinline__ float4 get(int lane, int fragment) {
    const float *upper = pair(lane, fragment, 0), *lower = pair(lane, fragment, 1);
    return {upper[0], upper[1], lower[0], lower[1]};
  }

 private:
  __device__ __forceinline__ float* pair(int lane, int fragment, int half) {
    return &at(lane / 4 + 8 * half, 8 * fragment + lane % 4 * 2);
  }

  float values_[kRows * kColumns];
};

template <int kTileN>
class WideWarpEpilogue {
  using Piece = WidePiece;
  using Sums = float[kTileN / 2];
  static constexpr int kPieces = kTileN / Piece::kColumns;

 public:
  __device__ WideWarpEpilogue(const WideOutput& output, const Sink& sink, Piece& piece, int warp)
      : sink_(sink),
        piece_(piece),
        swapped_(output.swapped),
        packed_(output.packed),
        first_row_(warp * Piece::kRows),
        end_column_(swapped_ ? sink.rows.end() : sink.columns.end()) {}

  // If `amends`, `amend(piece, row, column)` may change each piece, which starts there in the tile.
  template <class Amend>
  __device__ __forceinline__ void store(const Sums& sums, bool amends, Amend amend) {
    if (sink_.residual) prefetch_residual();
    if (!amends && sink_.activation == Activation::kNone) {
      if (!sink_.residual) {
        return with_flags(packed_, swapped_, [&]<bool kPacked, bool kSwapped>() {
          store_plainly<kPacked ? 4 : 1, kSwapped, false>(sums);
        });
      }
      if (packed_ && !swapped_) return store_plainly<4, false, true>(sums);
    }
#pragma unroll 1
    for (int piece = 0; piece * Piece::kColumns < end_column_; ++piece) {
      const auto comb = comb_of<1, true>(swapped_, piece);
      stage(sums, piece);
      if (amends) amend(piece_, first_row_, piece * Piece::kColumns);
      float values[Piece::kValues];
      swapped_ ? read<1, true>(values) : read<1, false>(values);
      comb.finish(sink_, values);
    }
  }

  __device__ __forceinline__ void store(const Sums& sums) {
    store(sums, false, [](auto&&...) {});
  }

 private:
  // Read anew for each tile, or the compiler would keep every variant's offsets through all tiles.
  static __device__ __forceinline__ int fresh_lane() {
    unsigned lane;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(lane));
    return lane % kWarpSize;
  }

  // The usual cases, with few branches to take: the tensor cores are idle meanwhile.
  template <int kSize, bool kSwapped, bool kAddsResidual>
  __device__ __forceinline__ void store_plainly(const Sums& sums) {
    constexpr int kUnrolled = kSize > 1 ? kPieces : 1;
    auto comb = comb_of<kSize, kAddsResidual>(kSwapped, 0);
#pragma unroll kUnrolled
    for (int piece = 0; piece < kPieces; ++piece) {
      stage(sums, piece);
      const auto current = comb;
      // The next piece's terms are loaded early, once the sums have left registers for them.
      const bool is_early = !kAddsResidual || kPieces - piece <= 5;
      if (is_early && piece + 1 < kPieces)
        comb = comb_of<kSize, kAddsResidual>(kSwapped, piece + 1);
      float values[Piece::kValues];
      read<kSize, kSwapped>(values);
      current.finish_plainly(sink_, values);
      if ((piece + 1) * Piece::kColumns >= end_column_) return;
      if (!is_early) comb = comb_of<kSize, kAddsResidual>(kSwapped, piece + 1);
    }
  }

  __device__ __forceinline__ void stage(const Sums& sums, int piece) {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kPieces * Piece::kFragments; ++i) {
      if (i / Piece::kFragments != piece) continue;
      const float* values = &sums[4 * i];
      piece_.put(lane_, i % Piece::kFragments, {values[0], values[1], values[2], values[3]});
    }
  }

  // A lane's first pack in a piece that is turned as the output is, and the rows between its packs.
  struct Place {
    int row, column, row_step;
  };

  template <int kSize>
  __device__ __forceinline__ Place place(bool swapped) const {
    const auto among = [&](int lanes) {
      return Place{lane_ / lanes, lane_ % lanes * kSize, kWarpSize / lanes};
    };
    return swapped ? among(Piece::kRows / kSize) : among(Piece::kColumns / kSize);
  }

  template <int kSize, bool kMayAddResidual>
  __device__ __forceinline__ auto comb_of(bool swapped, int piece) const {
    const auto [row, column, row_step] = place<kSize>(swapped);
    const int first_column = piece * Piece::kColumns;
    return Comb<kSize, Piece::kValues / kSize, kMayAddResidual>(
        sink_, row + (swapped ? first_column : first_row_),
        column + (swapped ? first_row_ : first_column), row_step);
  }

  template <int kSize, bool kSwapped>
  __device__ __forceinline__ void read(float (&values)[Piece::kValues]) {
    const Place first = place<kSize>(kSwapped);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < Piece::kValues / kSize; ++i) {
      const int row = first.row + i * first.row_step;
      const auto pack =
          kSwapped
              ? Pack<float, kSize>::from([&](int j) { return piece_.at(first.column + j, row); })
              : Pack<float, kSize>::load(&piece_.at(row, first.column));
#pragma unroll
      for (int j = 0; j < kSize; ++j) values[i * kSize + j] = pack[j];
    }
  }

  // Into L2, so that only the first piece waits for memory.
  __device__ __forceinline__ void prefetch_residual() const {
#pragma unroll 1
    for (int i = lane_; i < (swapped_ ? kTileN : kTileN / 2); i += kWarpSize) {
      const int row = swapped_ ? i : first_row_ + i % Piece::kRows;
      const int column = swapped_ ? first_row_ : i / Piece::kRows * Piece::kColumns;
      if (!sink_.rows.has(row) || !sink_.columns.has(column)) continue;
      asm volatile("prefetch.global.L2 [%0];" ::"l"(sink_.residual +
                                                    row * sink_.residual_row_stride +
                                                    column * sink_.residual_column_stride));
    }
  }

  const Sink sink_;
  Piece& piece_;
  const bool swapped_, packed_;
  const int first_row_, end_column_;
  const int lane_ = fresh_lane();
};

}  // namespace hpc::sm90
