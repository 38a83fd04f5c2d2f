// fp32 accuracy from six bf16 products, as tile/fp32_split.cuh describes.
#include "gemm/wide/sm90/float.cuh"
#include "tile/fp32_split.cuh"

namespace hpc::sm90 {
namespace {

// A line of B becomes its high parts and then its middle ones. The low ones fill half a line of the
// extra bytes. Within each 8 of K, both factors pair K with K + 4, as `Fragments` holds them.
template <int kColumns>
class SplitMethod {
 public:
  static constexpr int kTileN = kColumns, kExtraBytes = kTileN * kBoxBytes;
  float sums[kTileN / 2];

  static __device__ __forceinline__ bool converts(const WideFactor&) { return true; }

  static __device__ __forceinline__ void convert(const float (&row)[kFloatSide],
                                                 const FloatStage& stage, int square) {
    const TileLine line = TileLine::of(stage.b + square * kFloatSquareBytes);
    const TileLine low = TileLine::of(stage.extra + square * kFloatSquareBytes);
#pragma unroll
    for (int chunk = 0; chunk < kPartChunks; ++chunk) {
      uint32_t words[kSplitParts][4];
#pragma unroll
      for (int i = 0; i < 4; ++i) put(words, i, row[8 * chunk + i], row[8 * chunk + i + 4]);
      line.store(chunk, words[0]);
      line.store(kPartChunks + chunk, words[1]);
      low.store(kPartChunks * stage.parity ^ chunk, words[2]);
    }
  }

  __device__ SplitMethod(const FloatArguments& arguments, int warp)
      : arguments_(arguments), group_(warp / kGroupWarps) {
    if (group_ == 1) pass_turn();
  }

  // The two warpgroups take turns: one multiplies while the other adds up and splits.
  template <class Feed, class A>
  __device__ __forceinline__ void multiply(Feed& feed, A a, int steps) {
#pragma unroll
    for (float& sum : sums) sum = 0.0f;
    FloatStage stage = feed.await_stage();
    a.load(stage.a);
#pragma unroll 1
    for (int step = 1; step <= steps; ++step) {
      uint32_t parts[2][kSplitParts][4];
#pragma unroll
      for (int i = 0; i < 2 * A::kCount; ++i) {
        put(parts[i / 4], i % 4, a.values[i / 2][i % 2], a.values[i / 2][i % 2 + 2]);
      }
#pragma unroll
      for (int i = 0; i < 8 * kSplitParts; ++i) {
        cute::warpgroup_fence_operand(parts[i % 2][i / 8][i / 2 % 4]);
      }
      const TileAddress b[] = {tile_at(stage.b), tile_at(stage.b).offset(kPartBytes),
                               tile_at(stage.extra).offset(kPartBytes, stage.parity)};
      float terms[kTileN / 2];
      await_turn();
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < 2 * kSplitTerms; ++i) {
        const SplitTerm term = split_term(i / 2);
        multiply_registers<cute::bfloat16_t>(parts[i % 2][term.a],
                                             b[term.b].offset(kPartBytes / 2, i % 2), terms, i > 0);
        if (i == 8) pass_turn();  // Early, to cover the barrier's latency.
      }
      cute::warpgroup_commit_batch();
      feed.ring().advance();
      if (step < steps) {
        stage = feed.await_stage();
        a.load(stage.a);
      }
      cute::warpgroup_wait<0>();
      feed.ring().release_previous();
#pragma unroll
      for (int i = 0; i < kTileN / 2; ++i) {
        cute::warpgroup_fence_operand(terms[i]);
        sums[i] += terms[i];
      }
    }
  }

  __device__ __forceinline__ void store(const Work& work, WideWarpEpilogue<kTileN> epilogue) {
    float zero_if_finite[4] = {};
#pragma unroll
    for (int i = 0; i < kTileN / 2; ++i) {
      sums[i] = unscaled(sums[i]);
      zero_if_finite[i % 4] = fmaf(sums[i], 0.0f, zero_if_finite[i % 4]);
    }
    const auto& [w, x, y, z] = zero_if_finite;
    const bool is_suspect = __any_sync(kFullWarp, w + x + y + z != 0.0f);
    epilogue.store(sums, is_suspect, [&](WidePiece& piece, int row, int column) {
      mend(piece, work, work.row + row, work.column + column);
    });
  }

 private:
  static constexpr int kPartBytes = kBoxBytes / 2, kPartChunks = kPartBytes / 16;
  static constexpr int kTurnThreads = kFloatConsumerWarps * kWarpSize;

  static __device__ __forceinline__ void put(uint32_t (&words)[kSplitParts][4], int index,
                                             float first, float second) {
    const SplitPair pair = split_pair(first, second);
#pragma unroll
    for (int part = 0; part < kSplitParts; ++part) words[part][index] = pair.parts[part];
  }

  __device__ __forceinline__ void await_turn() const {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + group_), "n"(kTurnThreads) : "memory");
  }

  __device__ __forceinline__ void pass_turn() const {
    asm volatile("bar.arrive %0, %1;" ::"r"(2 - group_), "n"(kTurnThreads) : "memory");
  }

  __device__ __forceinline__ void mend(WidePiece& piece, const Work& work, int row,
                                       int column) const {
    const auto factor = [&](const Strided& values, int rows) {
      return StridedFactor{
          static_cast<const float*>(values.data) + work.batch * values.batch_stride,
          values.row_stride, values.column_stride, rows};
    };
    const ProductSize& size = arguments_.size;
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll 1
    for (int i = 0; i < WidePiece::kFragments; ++i) {
      piece.put(lane, i,
                mended(piece.get(lane, i), factor(arguments_.a.values, size.m),
                       factor(arguments_.b.values, size.n), row, column + 8 * i, 0, size.k));
    }
  }

  const FloatArguments& arguments_;
  const int group_;
};

}  // namespace

template <>
void wide_product<WideMethod::kSplit>(const Context& context, const WideParams& params) {
  launch_floats<SplitMethod, 32, 64, 128>(context, params);
}

}  // namespace hpc::sm90
