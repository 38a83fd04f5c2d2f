// A warpgroup's sum over the steps of a tile, laid out as an `sm90::Accumulator` is. Both loops
// call `before(step)` as they go, and release every stage that they have used.
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "quant/eight/sm90/stages.cuh"

namespace hpc::eight {

constexpr int kSliceDepth = 32, kSlices = kStepDepth / kSliceDepth;  // Of an instruction.

// Calls body<A, B>() with the types of two FP8 factors.
template <class Body>
__device__ __forceinline__ void with_fp8_types(const Factor& a, const Factor& b, Body body) {
  using E4m3 = cute::float_e4m3_t;
  using E5m2 = cute::float_e5m2_t;
  sm90::with_flags(a.layout.type == Type::kE4m3, b.layout.type == Type::kE4m3,
                   [&]<bool kA, bool kB>() {
                     body.template operator()<std::conditional_t<kA, E4m3, E5m2>,
                                              std::conditional_t<kB, E4m3, E5m2>>();
                   });
}

// A warp's 16 rows of a step of A.
struct HeldRows {
  uint32_t slices[kSlices][4];

  __device__ __forceinline__ void load(const char* lines) {
#pragma unroll
    for (int i = 0; i < kSlices; ++i) {
      const char* line = lines + fragment_offset(i * kSliceDepth);
      cute::SM75_U32x4_LDSM_N::copy(*reinterpret_cast<const cute::uint128_t*>(line), slices[i][0],
                                    slices[i][1], slices[i][2], slices[i][3]);
    }
  }
};

// Starts adding a step to the sums, or replacing them by it. `a` is a TileAddress or HeldRows.
template <class A, class B, class Rows, class Sum, int kValues>
__device__ __forceinline__ void multiply(const Rows& a, TileAddress b, Sum (&sums)[kValues],
                                         bool add) {
  namespace gmma = cute::SM90::GMMA;
  using Shape = cute::tuple<cute::Int<kGroupRows>, cute::Int<2 * kValues>, cute::Int<kSliceDepth>>;
  using C = std::conditional_t<std::is_integral_v<Sum>, int32_t, float>;
  const auto issue = [&]<size_t... kIndex>(int slice, std::index_sequence<kIndex...>) {
    const uint64_t columns = b.offset(slice * kSliceDepth).descriptor();
    const auto keeps = static_cast<gmma::ScaleOut>(add || slice > 0);
    if constexpr (std::is_same_v<Rows, HeldRows>) {
      const uint32_t* rows = a.slices[slice];
      decltype(gmma::rs_op_selector<A, B, C, Shape>())::fma(rows[0], rows[1], rows[2], rows[3],
                                                            columns, sums[kIndex]..., keeps);
    } else {
      decltype(gmma::ss_op_selector<A, B, C, Shape>())::fma(
          a.offset(slice * kSliceDepth).descriptor(), columns, sums[kIndex]..., keeps);
    }
  };
  cute::warpgroup_arrive();
#pragma unroll
  for (int slice = 0; slice < kSlices; ++slice) issue(slice, std::make_index_sequence<kValues>());
  cute::warpgroup_commit_batch();
}

// Waits for all but the last kPending products, and so for these sums.
template <int kPending, class Sum, int kValues>
__device__ __forceinline__ void await_sums(Sum (&sums)[kValues]) {
  cute::warpgroup_wait<kPending>();
#pragma unroll
  for (Sum& sum : sums) cute::warpgroup_fence_operand(sum);
}

// Leaves the whole sum to the tensor cores.
template <class A, class B, class Sum, int kValues, class Before>
__device__ __forceinline__ void sum_plainly(Sum (&sums)[kValues], Pipeline& ring,
                                            const Stages& stages, int warp, int steps,
                                            Before before) {
  __builtin_assume(steps > 0);
  const auto a = TileAddress::of(stages.tiles).offset(sm90::kSquareBytes, warp / kGroupWarps);
  const auto b = TileAddress::of(stages.tiles).offset(stages.a_bytes);
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ring.advance()) {
    before(step);
    ring.await_full();
    multiply<A, B>(a.offset(stages.bytes, ring.stage()), b.offset(stages.bytes, ring.stage()), sums,
                   step > 0);
    cute::warpgroup_wait<1>();
    ring.release_previous(step > 0);
  }
  await_sums<0>(sums);
  ring.release_previous();
}

// A thread's scales at one step.
template <StepScales kScales, int kColumns>
class Promoter {
 public:
  __device__ __forceinline__ void load(const float* scales, int warp) {
    if constexpr (kScales == StepScales::kNone) return;
    const int lane = threadIdx.x % kWarpSize;
    columns_ = scales + kMostRows + lane % 4 * 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) rows_[half] = scales[warp * kWarpRows + lane / 4 + 8 * half];
    if constexpr (kScales == StepScales::kStrips) {
      strips_ = Pack<float>::load(scales + kMostRows);
    }
  }

  // Adds the sums of one step for the columns from 2 * first on.
  template <int kValues>
  __device__ __forceinline__ void promote(const float (&fresh)[kValues], int first,
                                          float (&sums)[kColumns / 2]) const {
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      const int index = first + i, half = i / 2 % 2;
      if constexpr (kScales == StepScales::kNone) {
        sums[index] += fresh[i];
      } else if constexpr (kScales == StepScales::kStrips) {
        const float scale = rows_[half] * strips_[2 * index / kStripColumns];
        sums[index] = fmaf(fresh[i], scale, sums[index]);
      } else {
        const auto pair = Pack<float, 2>::load(columns_ + index / 4 * 8);
        sums[index] = fmaf(fresh[i] * rows_[half], pair[i % 2], sums[index]);
      }
    }
  }

 private:
  float rows_[2];
  Pack<float> strips_;
  const float* columns_;
};

// How a step's columns are cut into pieces, since registers cannot hold a wide sum twice.
struct Pieces {
  int columns;
  int in_flight;  // With one, only the other warpgroup's products hide a promotion.
  bool holds_a;   // In registers, so that the pieces read it from shared memory only once.
};

template <class A, class B, StepScales kScales, Pieces kPieces, int kValues, class Before>
__device__ __forceinline__ void sum_promoted(float (&sums)[kValues], Pipeline& ring,
                                             const Stages& stages, int warp, int steps,
                                             Before before) {
  constexpr int kFresh = kPieces.columns / 2, kCount = kValues / kFresh;
  constexpr int kLag = kPieces.in_flight - 1;
  __builtin_assume(steps > 0);
  const auto a = TileAddress::of(stages.tiles).offset(sm90::kSquareBytes, warp / kGroupWarps);
  const auto b = TileAddress::of(stages.tiles).offset(stages.a_bytes);
  HeldRows held;
  const auto hold = [&] {
    if (!kPieces.holds_a) return;
    held.load(stages.tiles + ring.stage() * stages.bytes + warp * kWarpRows * kBoxBytes);
  };
  float fresh[kPieces.in_flight][kFresh];
  const auto start = [&](int piece) {
    const auto columns =
        b.offset(stages.bytes, ring.stage()).offset(kPieces.columns * kBoxBytes, piece);
    auto& target = fresh[piece % kPieces.in_flight];
    if constexpr (kPieces.holds_a) {
      multiply<A, B>(held, columns, target, false);
    } else {
      multiply<A, B>(a.offset(stages.bytes, ring.stage()), columns, target, false);
    }
  };
#pragma unroll
  for (float& sum : sums) sum = 0.0f;
  ring.await_full();
  hold();
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    before(step);
    Promoter<kScales, 2 * kValues> promoter;
    start(0);
    promoter.load(stages.scales + ring.stage() * stages.scale_floats, warp);
    if (kLag) start(1);
#pragma unroll
    for (int piece = 0; piece + 1 < kCount; ++piece) {
      await_sums<kLag>(fresh[piece % kPieces.in_flight]);
      promoter.promote(fresh[piece % kPieces.in_flight], piece * kFresh, sums);
      if (piece + kPieces.in_flight < kCount) start(piece + kPieces.in_flight);
    }
    // The next stage is awaited while the last piece is multiplied.
    ring.advance();
    if (step + 1 < steps) ring.await_full();
    auto& last = fresh[(kCount - 1) % kPieces.in_flight];
    await_sums<0>(last);
    hold();
    if (kScales != StepScales::kColumns) ring.release_previous();
    promoter.promote(last, kValues - kFresh, sums);
    if (kScales == StepScales::kColumns) {
      __syncwarp();
      ring.release_previous();
    }
  }
}

}  // namespace hpc::eight
