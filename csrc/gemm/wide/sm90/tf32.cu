// fp32 factors rounded to TF32. The tensor cores themselves would truncate them.
#include "gemm/wide/sm90/float.cuh"

namespace hpc::sm90 {
namespace {

__device__ __forceinline__ void round_to_tf32(const float* values, uint32_t (&words)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    asm volatile("cvt.rn.tf32.f32 %0, %1;" : "=r"(words[i]) : "f"(values[i]));
  }
}

template <int kColumns>
class Tf32Method {
 public:
  static constexpr int kTileN = kColumns, kExtraBytes = 0;
  float sums[kTileN / 2];

  // The copy engine rounds what it loads.
  static __device__ __forceinline__ bool converts(const WideFactor& b) {
    return b.gathered || !b.k_major;
  }

  static __device__ __forceinline__ void convert(const float (&row)[kFloatSide],
                                                 const FloatStage& stage, int square) {
    const TileLine line = TileLine::of(stage.b + square * kFloatSquareBytes);
#pragma unroll
    for (int chunk = 0; chunk < kFloatSide / 4; ++chunk) {
      uint32_t words[4];
      round_to_tf32(&row[4 * chunk], words);
      line.store(chunk, words);
    }
  }

  __device__ Tf32Method(const FloatArguments&, int) {}

  // A stage goes in two halves, so that one's registers are refilled while the other runs.
  template <class Feed, class A>
  __device__ __forceinline__ void multiply(Feed& feed, A a, int steps) {
#pragma unroll
    for (float& sum : sums) {
      sum = 0.0f;
      cute::warpgroup_fence_operand(sum);
    }
    FloatStage stage = feed.await_stage();
    a.load(stage.a);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      uint32_t rounded[A::kCount][4];
      const auto start_half = [&](int first) {
#pragma unroll
        for (int i = first; i < first + 2; ++i) round_to_tf32(a.values[i], rounded[i]);
        cute::warpgroup_arrive();
#pragma unroll
        for (int i = first; i < first + 2; ++i) {
          multiply_registers<cute::tfloat32_t>(
              rounded[i], tile_at(stage.b).offset(8 * sizeof(float), i), sums, true);
        }
        cute::warpgroup_commit_batch();
      };
      start_half(0);
      cute::warpgroup_wait<1>();
      feed.ring().release_previous(step > 0);
      start_half(2);
      feed.ring().advance();
      if (step + 1 < steps) {
        stage = feed.await_stage();
        a.load(stage.a);
      }
      cute::warpgroup_wait<1>();
    }
    cute::warpgroup_wait<0>();
    feed.ring().release_previous();
#pragma unroll
    for (float& sum : sums) cute::warpgroup_fence_operand(sum);
  }

  __device__ __forceinline__ void store(const Work&, WideWarpEpilogue<kTileN> epilogue) const {
    epilogue.store(sums);
  }
};

}  // namespace

template <>
void wide_product<WideMethod::kTf32>(const Context& context, const WideParams& params) {
  launch_floats<Tf32Method, 32, 64, 128, 192, 256>(context, params);
}

}  // namespace hpc::sm90
