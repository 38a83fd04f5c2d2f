// A warpgroup's 64 x kTileN sum, in registers, and the wgmma instructions that add a stage to it.
#pragma once

#include <cute/arch/mma_sm90.hpp>
#include <utility>

#include "core/dtype.h"
#include "tile/sm90/loader.cuh"

namespace hpc::sm90 {

// Lane l of a warp holds, for each group g of 8 columns, values[4g .. 4g + 3]: the columns
// 2 * (l % 4) and the next one, in row l / 4 and then in row l / 4 + 8 of the warp's 16.
template <class T, int kTileN>
struct Accumulator {
  static constexpr int kValues = kTileN / 2;
  float values[kValues];

  // Starts adding the product of two tiles at these shared addresses, or replacing the sum by it.
  __device__ __forceinline__ void multiply(uint32_t a, bool a_k_major, uint32_t b, bool b_k_major,
                                           bool add) {
    if (a_k_major) {
      b_k_major ? multiply<true, true>(a, b, add) : multiply<true, false>(a, b, add);
    } else {
      b_k_major ? multiply<false, true>(a, b, add) : multiply<false, false>(a, b, add);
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

  template <bool kAKMajor, bool kBKMajor>
  __device__ __forceinline__ void multiply(uint32_t a, uint32_t b, bool add) {
    using Element = std::conditional_t<std::is_same_v<T, bf16>, cute::bfloat16_t, cute::half_t>;
    using Shape = cute::tuple<cute::Int<64>, cute::Int<kTileN>, cute::Int<kInstructionDepth>>;
    using cute::SM90::GMMA::Major;
    using Instruction =
        decltype(cute::SM90::GMMA::ss_op_selector<Element, Element, float, Shape,
                                                  kAKMajor ? Major::K : Major::MN,
                                                  kBKMajor ? Major::K : Major::MN>());
    cute::warpgroup_arrive();
#pragma unroll
    for (int k = 0; k < kSquareSide; k += kInstructionDepth) {
      issue<Instruction>(descriptor<kAKMajor>(a, k), descriptor<kBKMajor>(b, k), add || k > 0,
                         std::make_index_sequence<kValues>());
    }
    cute::warpgroup_commit_batch();
  }

  template <class Instruction, size_t... kIndex>
  __device__ __forceinline__ void issue(uint64_t a, uint64_t b, bool add,
                                        std::index_sequence<kIndex...>) {
    Instruction::fma(a, b, values[kIndex]..., static_cast<cute::SM90::GMMA::ScaleOut>(add));
  }

  // In units of 16 bytes: the address, the distance between squares, and that between 8 lines.
  template <bool kKMajor>
  static __device__ __forceinline__ uint64_t descriptor(uint32_t tile, int k) {
    constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
    constexpr uint64_t kLineGroups = uint64_t{8 * kBoxBytes / 16} << 32;
    constexpr uint32_t kSquares = (kSquareBytes / 16) << 16;
    // A shared address also carries the block's rank in its cluster, in the high bits.
    const uint32_t start = (tile & 0x3ffff) / 16 + k * (kKMajor ? sizeof(T) : kBoxBytes) / 16;
    return kSwizzle128 | kLineGroups | (start + kSquares);
  }
};

}  // namespace hpc::sm90
