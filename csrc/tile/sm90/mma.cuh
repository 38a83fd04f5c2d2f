// A warpgroup's 64 x kTileN sum, in registers, and the wgmma instructions that add a stage to it.
#pragma once

#include <cute/arch/mma_sm90.hpp>
#include <utility>

#include "core/dtype.h"
#include "tile/sm90/loader.cuh"

namespace hpc::sm90 {

// A tile as the loader leaves it, in the form that wgmma takes. Its fields count 16 bytes.
struct TileAddress {
  uint32_t start_and_square_stride;

  static __device__ __forceinline__ TileAddress of(const void* tile) {
    // A shared address also carries the block's rank in its cluster, in the high bits.
    return {(cute::cast_smem_ptr_to_uint(tile) & 0x3ffff) / 16 | (kSquareBytes / 16) << 16};
  }

  __device__ __forceinline__ TileAddress offset(uint32_t bytes, int times = 1) const {
    return {start_and_square_stride + bytes / 16 * times};
  }

  __device__ __forceinline__ uint64_t descriptor() const {
    constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
    constexpr uint64_t kEightLineStride = uint64_t{8 * kBoxBytes / 16} << 32;
    return kSwizzle128 | kEightLineStride | start_and_square_stride;
  }
};

// Lane l of a warp holds, for each group g of 8 columns, values[4g .. 4g + 3]: the columns
// 2 * (l % 4) and the next one, in row l / 4 and then in row l / 4 + 8 of the warp's 16.
template <class T, int kTileN>
struct Accumulator {
  static constexpr int kValues = kTileN / 2;
  float values[kValues];

  // Starts adding the product of two tiles to the sum, or replacing the sum by it. A warp stalls
  // on each of the four instructions until the one before has run, so `meanwhile(i)` follows each.
  // Only the first kWidth columns take part.
  template <bool kAKMajor, bool kBKMajor, int kWidth = kTileN, class Meanwhile>
  __device__ __forceinline__ void multiply(TileAddress a, TileAddress b, bool add,
                                           Meanwhile meanwhile) {
    using Element = std::conditional_t<std::is_same_v<T, bf16>, cute::bfloat16_t, cute::half_t>;
    using Shape = cute::tuple<cute::Int<64>, cute::Int<kWidth>, cute::Int<kInstructionDepth>>;
    using cute::SM90::GMMA::Major;
    using Instruction =
        decltype(cute::SM90::GMMA::ss_op_selector<Element, Element, float, Shape,
                                                  kAKMajor ? Major::K : Major::MN,
                                                  kBKMajor ? Major::K : Major::MN>());
    cute::warpgroup_arrive();
#pragma unroll
    for (int k = 0; k < kSquareSide; k += kInstructionDepth) {
      issue<Instruction>(a.offset(k * (kAKMajor ? sizeof(T) : kBoxBytes)).descriptor(),
                         b.offset(k * (kBKMajor ? sizeof(T) : kBoxBytes)).descriptor(),
                         add || k > 0, std::make_index_sequence<kWidth / 2>());
      if (k + kInstructionDepth == kSquareSide) cute::warpgroup_commit_batch();
      meanwhile(k / kInstructionDepth);
    }
  }

  __device__ __forceinline__ void await_all_but_last() { cute::warpgroup_wait<1>(); }

  __device__ __forceinline__ void await_all() {
    cute::warpgroup_wait<0>();
#pragma unroll
    for (float& value : values) cute::warpgroup_fence_operand(value);
  }

 private:
  static constexpr int kInstructionDepth = 16;

  template <class Instruction, size_t... kIndex>
  __device__ __forceinline__ void issue(uint64_t a, uint64_t b, bool add,
                                        std::index_sequence<kIndex...>) {
    Instruction::fma(a, b, values[kIndex]..., static_cast<cute::SM90::GMMA::ScaleOut>(add));
  }
};

}  // namespace hpc::sm90
