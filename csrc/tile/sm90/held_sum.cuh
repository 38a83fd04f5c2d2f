// A warp's 16 rows of a finished sum, rounded into half as many registers, and their way out: piece
// by piece through shared memory, which turns pairs of columns into packs of eight.
#pragma once

#include <cute/arch/util.hpp>
#include <cute/numeric/numeric_types.hpp>

#include "core/rows.h"
#include "device/pack.cuh"

namespace hpc::sm90 {

constexpr int kWarpRows = 16;
constexpr int kPieceRows = 8, kPieceColumns = 64;
constexpr int kPackRowStep = 4;  // Between a thread's two packs of a piece.

// In shared memory. Lane l takes the packs at column 8 * (l % 8) of rows l / 8 and l / 8 + 4.
struct StagedPiece {
  cute::uint128_t packs[kPieceRows * kPieceColumns / 8];

  // Swizzled, so that the eight rows of a group do not meet in a bank.
  __device__ __forceinline__ cute::uint128_t& at(int row, int group) {
    return packs[8 * row + (group ^ row)];
  }

  // The pack at `group` in the first or the second of this lane's rows.
  template <class T>
  __device__ __forceinline__ T* in_own_row(int index, int group) {
    return reinterpret_cast<T*>(&at(threadIdx.x % kWarpSize / 8 + index * kPackRowStep, group));
  }

  template <class T>
  __device__ __forceinline__ Pack<T> own_pack(int index) {
    return Pack<T>::load(in_own_row<T>(index, threadIdx.x % 8));
  }
};

// Piece p starts at row 8 * (p % 2) and column 64 * (p / 2). The last two may be narrower.
template <int kColumns>
class HeldSum {
 public:
  static constexpr int kStrips = ceil_div(kColumns, kPieceColumns);
  static constexpr int kPieces = kWarpRows / kPieceRows * kStrips;

  // For an `Accumulator`'s values[4 * group + 2 * half] and the next one.
  __device__ __forceinline__ uint32_t& pair(int group, int half) {
    return pairs_[8 * (group / 8 * 2 + half) + group % 8];
  }

  // The warp must synchronise before and after.
  __device__ __forceinline__ void stage(int piece, StagedPiece& staged) const {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int i = 0; i < 2 * kPieces; ++i) {
      const int columns_left = kColumns - i / 4 * kPieceColumns - i % 2 * 32;
      if (columns_left <= 0) continue;
      store_fragments_if(i / 2 == piece, &pairs_[4 * i], columns_left,
                         staged.at(lane % 8, i % 2 * 4 + lane / 8));
    }
  }

 private:
  // Given a branch, the compiler would index the registers at run time, in local memory.
  static __device__ __forceinline__ void store_fragments_if(bool condition, const uint32_t* pairs,
                                                            int columns, cute::uint128_t& line) {
    const uint32_t address = cute::cast_smem_ptr_to_uint(&line);
    if (columns == 16) {
      asm volatile(
          "{ .reg .pred p; setp.ne.b32 p, %3, 0;\n"
          "@p stmatrix.sync.aligned.x2.m8n8.shared.b16 [%0], {%1, %2}; }" ::"r"(address),
          "r"(pairs[0]), "r"(pairs[1]), "r"(int{condition})
          : "memory");
    } else {
      asm volatile(
          "{ .reg .pred p; setp.ne.b32 p, %5, 0;\n"
          "@p stmatrix.sync.aligned.x4.m8n8.shared.b16 [%0], {%1, %2, %3, %4}; }" ::"r"(address),
          "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]), "r"(int{condition})
          : "memory");
    }
  }

  uint32_t pairs_[8 * kPieces];
};

}  // namespace hpc::sm90
