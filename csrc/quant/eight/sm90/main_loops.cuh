// A warpgroup's sum over the steps of a tile, laid out as an `sm90::Accumulator` is. Both loops
// call `before(step)` as they go, and release every stage that they have used.
#pragma once

#include "quant/eight/sm90/stages.cuh"

namespace hpc::quant::eight {

constexpr int kSliceDepth = 32, kSlices = kStepDepth / kSliceDepth;  // Of an instruction.

struct Nothing {
  template <class... Arguments>
  __device__ void operator()(Arguments...) const {}
};

// Calls body<A, B>() with the types of two FP8 factors.
template <class Body>
__device__ __forceinline__ void with_fp8_types(const Factor& a, const Factor& b, Body body) {
  using E4m3 = cute::float_e4m3_t;
  using E5m2 = cute::float_e5m2_t;
  sm90::with_flags(
      a.layout.type == Type::kE4m3, b.layout.type == Type::kE4m3, [&]<bool kA, bool kB>() {
        body.template
        operator()<std::conditional_t<kA, E4m3, E5m2>, std::conditional_t<kB, E4m3, E5m2>>();
      });
}

// Starts adding a step to the sums, or replacing them by it.
template <class A, class B, class Sum, int kValues>
__device__ __forceinline__ void multiply(TileAddress a, TileAddress b, Sum (&sums)[kValues],
                                         bool add) {
  namespace gmma = cute::SM90::GMMA;
  using Shape = cute::tuple<cute::Int<kGroupRows>, cute::Int<2 * kValues>, cute::Int<kSliceDepth>>;
  using C = std::conditional_t<std::is_integral_v<Sum>, int32_t, float>;
  const auto issue = [&]<size_t... kIndex>(int slice, std::index_sequence<kIndex...>) {
    const uint64_t columns = b.offset(slice * kSliceDepth).descriptor();
    const auto keeps = static_cast<gmma::ScaleOut>(add || slice > 0);
    decltype(gmma::ss_op_selector<A, B, C, Shape>())::fma(
        a.offset(slice * kSliceDepth).descriptor(), columns, sums[kIndex]..., keeps);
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

// Leaves the whole sum to the tensor cores. `also(a, add)` may start another product of each step.
template <class A, class B, class Sum, int kValues, class Before, class Also = Nothing>
__device__ __forceinline__ void sum_plainly(Sum (&sums)[kValues], Pipeline& ring,
                                            const Stages& stages, int warp, int steps,
                                            Before before, Also also = {}) {
  __builtin_assume(steps > 0);
  const auto a = TileAddress::of(stages.tiles).offset(sm90::kSquareBytes, warp / kGroupWarps);
  const auto b = TileAddress::of(stages.tiles).offset(stages.a_bytes);
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ring.advance()) {
    before(step);
    ring.await_full();
    also(a.offset(stages.bytes, ring.stage()), step > 0);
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
  __device__ __forceinline__ void load(ScaleRing& ring, int warp) {
    if constexpr (kScales == StepScales::kNone) return;
    const float* scales = ring.step(ScaleRing::step_floats(kScales, kColumns));
    ring.advance();
    const int lane = threadIdx.x % kWarpSize;
    columns_ = scales + kMostRows + lane % 4 * kWidth;
#pragma unroll
    for (int half = 0; half < 2; ++half)
      rows_[half] = scales[warp * kWarpRows + lane / 4 + 8 * half];
    if constexpr (kScales == StepScales::kStrips) {
      strips_ = Pack<float>::load(scales + kMostRows);
    }
  }

  // Adds the sums of one step for the columns from 2 * first on.
  template <int kValues>
  __device__ __forceinline__ void promote(const float (&fresh)[kValues], int first,
                                          float (&sums)[kColumns / 2]) const {
    const auto add = [&](int i, float scale) {
      sums[first + i] = fmaf(fresh[i], scale, sums[first + i]);
    };
    if constexpr (kScales == StepScales::kColumns) {
      for_each_product<kValues>(first, add);
    } else {
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        if constexpr (kScales == StepScales::kNone) {
          sums[first + i] += fresh[i];
        } else {
          add(i, rows_[i / 2 % 2] * strips_[2 * (first + i) / kStripColumns]);
        }
      }
    }
  }

 private:
  static constexpr int kWidth = kColumns % kShuffledColumns == 0 ? 4 : 2;

  // Calls body(i, scale) for the sum at first + i.
  template <int kValues, class Body>
  __device__ __forceinline__ void for_each_product(int first, Body body) const {
    static_assert(kValues % (2 * kWidth) == 0);
#pragma unroll
    for (int done = 0; done < kValues; done += 2 * kWidth) {
      // By hand, or the compiler would load one scale at a time.
      const uint32_t address = cute::cast_smem_ptr_to_uint(columns_ + 2 * (first + done));
      float scales[kWidth];
      if constexpr (kWidth == 4) {
        asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                     : "=f"(scales[0]), "=f"(scales[1]), "=f"(scales[2]), "=f"(scales[3])
                     : "r"(address));
      } else {
        asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];"
                     : "=f"(scales[0]), "=f"(scales[1])
                     : "r"(address));
      }
#pragma unroll
      for (int i = 0; i < 2 * kWidth; ++i)
        body(done + i, rows_[i / 2 % 2] * scales[i / 4 * 2 + i % 2]);
    }
  }

  float rows_[2];
  Pack<float> strips_;
  const float* columns_;
};

// Adds up the steps in fp32 registers. Those cannot hold a wide sum twice, so a step of more than
// kMostFresh sums goes in two pieces, and the other warpgroup's products hide each promotion.
// Holding A in registers, and keeping two narrower pieces in flight, both measure slower.
template <class A, class B, StepScales kScales, int kMostFresh, int kValues, class Before>
__device__ __forceinline__ void sum_promoted(float (&sums)[kValues], Pipeline& ring,
                                             ScaleRing& scale_ring, const Stages& stages, int warp,
                                             int steps, Before before) {
  constexpr int kFresh = kValues > kMostFresh ? kValues / 2 : kValues;
  __builtin_assume(steps > 0);
  const auto a = TileAddress::of(stages.tiles).offset(sm90::kSquareBytes, warp / kGroupWarps);
  const auto b = TileAddress::of(stages.tiles).offset(stages.a_bytes);
  float fresh[kFresh];
  const auto start = [&](int first) {
    multiply<A, B>(a.offset(stages.bytes, ring.stage()),
                   b.offset(stages.bytes, ring.stage()).offset(2 * first * kBoxBytes), fresh,
                   false);
  };
#pragma unroll
  for (float& sum : sums) sum = 0.0f;
  ring.await_full();
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    before(step);
    Promoter<kScales, 2 * kValues> promoter;
    start(0);
    promoter.load(scale_ring, warp);
    if constexpr (kFresh < kValues) {
      await_sums<0>(fresh);
      promoter.promote(fresh, 0, sums);
      start(kFresh);
    }
    // The next stage is awaited while the last piece is multiplied.
    ring.advance();
    if (step + 1 < steps) ring.await_full();
    await_sums<0>(fresh);
    if (kScales != StepScales::kColumns) ring.release_previous();
    promoter.promote(fresh, kValues - kFresh, sums);
    if (kScales == StepScales::kColumns) {
      __syncwarp();
      ring.release_previous();
    }
  }
}

}  // namespace hpc::quant::eight
