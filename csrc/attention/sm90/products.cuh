// A warpgroup's products of tiles as heads.cuh lays them out. They start, and the caller waits.
#pragma once

#include "attention/sm90/heads.cuh"
#include "device/pack.cuh"
#include "tile/sm80/instructions.cuh"
#include "tile/sm90/mma.cuh"

namespace hpc::attention::sm90 {

namespace GMMA = cute::SM90::GMMA;

constexpr int kInstructionDepth = 16;

// A tile in shared memory whose slabs have kRows rows. If kSumsRows, a product sums over its rows,
// and otherwise over its columns.
template <int kRows, bool kSumsRows>
struct Operand {
  static constexpr auto kMajor = kSumsRows ? GMMA::Major::MN : GMMA::Major::K;
  static constexpr int kSlabBytes = kRows * kBoxBytes;
  hpc::sm90::TileAddress address;

  static __device__ __forceinline__ Operand at(const void* tile) {
    return {{(cute::cast_smem_ptr_to_uint(tile) & 0x3ffff) / 16 | (kSlabBytes / 16) << 16}};
  }

  __device__ __forceinline__ Operand moved(uint32_t bytes, int times = 1) const {
    return {address.offset(bytes, times)};
  }

  __device__ __forceinline__ uint64_t descriptor(int k) const {
    const int bytes =
        kSumsRows ? k * kBoxBytes : k / kSlabColumns * kSlabBytes + k % kSlabColumns * 2;
    return address.offset(bytes).descriptor();
  }
};

// The left factor in registers: for each 16 of depth, the pairs of a sum of 16 columns, in order.
template <int kDepth>
struct HeldOperand {
  uint32_t words[kDepth / 4];

  template <class T>
  __device__ __forceinline__ void round(const float (&values)[kDepth / 2]) {
#pragma unroll
    for (int i = 0; i < kDepth / 4; ++i) words[i] = pack_pair<T>(values[2 * i], values[2 * i + 1]);
  }

  // As the warp's 16 rows from `first_row` on, of a tile whose slabs have kRows rows.
  template <int kRows>
  __device__ __forceinline__ void store(char* tile, int first_row) const {
#pragma unroll
    for (int k = 0; k < kDepth; k += kInstructionDepth) {
      const uint32_t* four = &words[k / 4];
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       line<kRows>(tile, first_row, k)),
                   "r"(four[0]), "r"(four[1]), "r"(four[2]), "r"(four[3])
                   : "memory");
    }
  }

  template <int kRows>
  __device__ __forceinline__ void load(const char* tile, int first_row) {
#pragma unroll
    for (int k = 0; k < kDepth; k += kInstructionDepth) {
      const auto four = sm80::load_matrices<false>(line<kRows>(tile, first_row, k));
#pragma unroll
      for (int i = 0; i < 4; ++i) words[k / 4 + i] = four.words[i];
    }
  }

 private:
  template <int kRows>
  static __device__ __forceinline__ uint32_t line(const char* tile, int first_row, int k) {
    const int lane = threadIdx.x % kWarpSize;
    const uint32_t first = cute::cast_smem_ptr_to_uint(tile) + (first_row + lane % 16) * kBoxBytes +
                           16 * (lane / 16 ^ lane % 8);
    return (first ^ k % kSlabColumns * 2) + k / kSlabColumns * kRows * kBoxBytes;
  }
};

// Keeps the compiler from moving a use of the registers across a wait or a start.
template <class Word, int kCount>
__device__ __forceinline__ void pin(Word (&words)[kCount]) {
#pragma unroll
  for (Word& word : words) cute::warpgroup_fence_operand(word);
}

namespace detail {

template <class T>
using Element = std::conditional_t<std::is_same_v<T, bf16>, cute::bfloat16_t, cute::half_t>;

template <int kCount>
using Extent = cute::tuple<cute::Int<64>, cute::Int<2 * kCount>, cute::Int<kInstructionDepth>>;

template <class T, int kDepth, class B, size_t... kIndex>
__device__ __forceinline__ void issue(float* sums, const HeldOperand<kDepth>& a, const B& b, int k,
                                      GMMA::ScaleOut scale, std::index_sequence<kIndex...>) {
  using Instruction =
      decltype(GMMA::rs_op_selector<Element<T>, Element<T>, float, Extent<sizeof...(kIndex)>,
                                    GMMA::Major::K, B::kMajor>());
  const uint32_t* four = &a.words[k / 4];
  Instruction::fma(four[0], four[1], four[2], four[3], b.descriptor(k), sums[kIndex]..., scale);
}

template <class T, int kRows, bool kSumsRows, class B, size_t... kIndex>
__device__ __forceinline__ void issue(float* sums, const Operand<kRows, kSumsRows>& a, const B& b,
                                      int k, GMMA::ScaleOut scale, std::index_sequence<kIndex...>) {
  using Instruction =
      decltype(GMMA::ss_op_selector<Element<T>, Element<T>, float, Extent<sizeof...(kIndex)>,
                                    Operand<kRows, kSumsRows>::kMajor, B::kMajor>());
  Instruction::fma(a.descriptor(k), b.descriptor(k), sums[kIndex]..., scale);
}

}  // namespace detail

// sums (+)= a * b over kDepth, as one group. `a` is an `Operand` or a `HeldOperand`.
template <class T, int kDepth, int kCount, class A, class B>
__device__ __forceinline__ void start_product(float (&sums)[kCount], const A& a, const B& b,
                                              bool adds) {
  cute::warpgroup_arrive();
#pragma unroll
  for (int k = 0; k < kDepth; k += kInstructionDepth) {
    detail::issue<T>(sums, a, b, k, static_cast<GMMA::ScaleOut>(adds || k > 0),
                     std::make_index_sequence<kCount>());
  }
  cute::warpgroup_commit_batch();
}

}  // namespace hpc::attention::sm90
