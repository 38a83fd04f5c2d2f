// What each method multiplies, and how.
//
// Parts are cut by `rearrange`, each scaled to the size of the value. A short run of the sum goes
// through the terms, smallest first. Terms of the same size are added by the tensor cores, which
// truncate, and then join the total by an ordinary, scaled addition.
#pragma once

#include "conv/implicit/sm90/implicit.h"
#include "conv/implicit/sm90/rearrange.h"
#include "device/pack.cuh"
#include "tile/sm90/mma.cuh"

namespace hpc::sm90::conv {

constexpr int kTeamWarps = 4, kTeamThreads = kTeamWarps * kWarpSize;
constexpr int kSlices = 4;  // The instructions that it takes to go through a line.
constexpr int kSliceBytes = kBoxBytes / kSlices;
constexpr int kSliceLines = kSquareSide / kSlices;  // For an operand that is summed across lines.

template <Method kMethod>
using Element = std::conditional_t<
    kMethod == Method::kTf32, cute::tfloat32_t,
    std::conditional_t<kMethod == Method::kFp16, cute::half_t, cute::bfloat16_t>>;

template <Method kMethod>
using Result = std::conditional_t<kMethod == Method::kBf16, bf16,
                                  std::conditional_t<kMethod == Method::kFp16, fp16, float>>;

template <Method kMethod, bool kAKMajor, bool kBKMajor, int kValues>
__device__ __forceinline__ void multiply_slice(TileAddress a, TileAddress b, int slice, bool add,
                                               float (&sums)[kValues]) {
  using namespace cute::SM90::GMMA;
  using E = Element<kMethod>;
  using Shape =
      cute::tuple<cute::Int<64>, cute::Int<2 * kValues>, cute::Int<kSliceBytes / sizeof(E)>>;
  using Instruction = decltype(ss_op_selector<E, E, float, Shape, kAKMajor ? Major::K : Major::MN,
                                              kBKMajor ? Major::K : Major::MN>());
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    Instruction::fma(a.offset(kAKMajor ? kSliceBytes : kSliceLines * kBoxBytes, slice).descriptor(),
                     b.offset(kBKMajor ? kSliceBytes : kSliceLines * kBoxBytes, slice).descriptor(),
                     sums[kIndex]..., static_cast<ScaleOut>(add));
  }(std::make_index_sequence<kValues>());
}

// Starts adding the products of the first slices to the sums, or replacing the sums by them.
template <Method kMethod, bool kAKMajor, bool kBKMajor, int kCount, int kValues>
__device__ __forceinline__ void multiply_line(TileAddress a, TileAddress b, bool add,
                                              float (&sums)[kValues]) {
  cute::warpgroup_arrive();
#pragma unroll
  for (int slice = 0; slice < kCount; ++slice) {
    multiply_slice<kMethod, kAKMajor, kBKMajor>(a, b, slice, add || slice > 0, sums);
  }
  cute::warpgroup_commit_batch();
}

template <int kValues>
__device__ __forceinline__ void await_products(float (&sums)[kValues]) {
  cute::warpgroup_wait<0>();
#pragma unroll
  for (float& sum : sums) cute::warpgroup_fence_operand(sum);
}

// Terms of size n are 2^(-8n) of the product, and there are n + 1 of them.
struct Terms {
  // Calls body(part of one factor, part of the other) for each term, smallest first.
  template <class Body>
  static __device__ __forceinline__ void for_each(int parts, Body body) {
#pragma unroll 1
    for (int size = parts - 1; size >= 0; --size) {
#pragma unroll 1
      for (int part = 0; part <= size; ++part) body(part, size - part);
    }
  }

  template <int kValues>
  static __device__ __forceinline__ void add(int size, const float (&terms)[kValues],
                                             float (&totals)[kValues]) {
    const float scale = size == 0   ? 1.0f
                        : size == 1 ? 1 / kPartScale
                                    : 1 / (kPartScale * kPartScale);
#pragma unroll
    for (int i = 0; i < kValues; ++i) totals[i] = fmaf(terms[i], scale, totals[i]);
  }
};

}  // namespace hpc::sm90::conv
