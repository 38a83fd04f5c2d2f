// Two warpgroups take turns at the tensor cores. Six products last long enough to hide the other
// group's softmax, and while both use the keys or the values, the others can be loaded.
#include "attention/sm90/query_kernel.cuh"
#include "attention/wide/rows.cuh"
#include "attention/wide/sm90/forward.h"

namespace hpc::attention::wide {
namespace {

using namespace sm90;

template <int kWidth, int kKeys, bool kGeneral>
struct SplitShape : QueryShape<bf16, kSplitParts * kWidth, 128, kKeys, kGeneral, 1> {
  using Cursor = QueryCursor<SplitShape>;
  // The cursor works out scores for this type.
  using T = float;

  struct Extra {
    int value_depth;
  };

  static __device__ __forceinline__ void consume(Cursor cursor) {
    const AttentionCall& call = cursor.arguments.call;
    const Turns<2> turns(cursor.warp / 4);
    while (cursor.open_next_tile()) {
      float sums[kWidth / 2] = {};
      ExactSoftmax softmax;
#pragma unroll 1
      while (step(cursor, turns, softmax, sums)) continue;
      const auto [sequence, head, first] = cursor.tile();
      const int row = first + 16 * cursor.warp + lane_row(), rows_left = sequence.queries - row;
      const float2 factors = softmax.close(call, cursor.score_unit(), head,
                                           sequence.statistic(call.size, head, row), rows_left);
      store_sums(sums, factors, call.out,
                 call.out.offset(sequence.batch, head, sequence.query_start + row), rows_left,
                 cursor.arguments.extra.value_depth);
    }
  }

  template <class Whole>
  static __device__ __forceinline__ Whole part(const Whole& operand, int index) {
    return operand.moved(kWidth / kSlabColumns * Whole::kSlabBytes, index);
  }

  // Returns whether the tile has more.
  static __device__ __forceinline__ bool step(Cursor& cursor, const Turns<2>& turns,
                                              ExactSoftmax& softmax, float (&sums)[kWidth / 2]) {
    QueryRings& rings = cursor.rings;
    float scores[kKeys / 2], fresh[kWidth / 2];
    rings.keys.await_full();
    turns.await();
#pragma unroll
    for (int i = 0; i < kSplitTerms; ++i) {
      start_product<bf16, kWidth>(scores, part(cursor.held(0), split_term(i).a),
                                  part(cursor.template keys<false>(), split_term(i).b), i > 0);
    }
    turns.pass();
    cute::warpgroup_wait<0>();
    pin(scores);
    release(rings.keys);
    const bool has_more = cursor.step();
    if (!has_more) release(rings.held);

    cursor.make_scores(scores);
    const float2 corrections = softmax.weigh(scores, cursor.score_unit() * kLog2E);
    const Dropout& dropout = cursor.arguments.dropout;
    if (kGeneral && dropout.is_on()) {
      drop<false>(scores, dropout, cursor.tile().sequence.batch, cursor.place(),
                  [](float) { return 0.0f; });
    }
    HeldOperand<kKeys> weights[kSplitParts];
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) {
      const SplitPair pair = parts_of(scores[2 * i], scores[2 * i + 1]);
#pragma unroll
      for (int j = 0; j < kSplitParts; ++j) weights[j].words[i] = pair.parts[j];
    }
    const auto pin_weights = [&] {
      pin(weights[0].words), pin(weights[1].words), pin(weights[2].words);
    };

    pin_weights();
    rings.values.await_full();
    turns.await();
#pragma unroll
    for (int i = 0; i < kSplitTerms; ++i) {
      start_product<bf16, kKeys>(fresh, weights[split_term(i).a],
                                 part(cursor.template values<true>(), split_term(i).b), i > 0);
    }
    turns.pass();
    cute::warpgroup_wait<0>();
    pin(fresh);
    pin_weights();
    release(rings.values);
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) {
      sums[i] = fmaf(sums[i], half_of(i) ? corrections.y : corrections.x, fresh[i]);
    }
    return has_more;
  }
};

}  // namespace

void forward_on_hopper(const Context& context, const HopperParams& params) {
  split_heads(context, params);
  AttentionCall call = params.call;
  call.q = params.q.heads, call.k = params.k.heads, call.v = params.v.heads;
  call.size.depth = call.size.value_depth = kSplitParts * params.tiling.depth;
  const auto offer = [&]<class... Shape>(Shape...) {
    return ((Shape::kDepth == call.size.depth &&
             launch_queries<Shape>(context, call, params.tiling, params.pieces,
                                   {params.call.size.value_depth})) ||
            ...);
  };
  require(
      offer(SplitShape<64, 128, false>(), SplitShape<64, 96, false>(), SplitShape<64, 96, true>(),
            SplitShape<128, 64, false>(), SplitShape<128, 64, true>()),
      "a configuration that was compiled");
}

}  // namespace hpc::attention::wide
