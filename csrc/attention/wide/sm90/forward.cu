// One stage of keys and one of values suffice: while both groups use one, the other is loaded.
#include "attention/wide/sm90/products.cuh"

namespace hpc::attention::wide {
namespace {

template <int kWidth, int kRows, int kKeys, bool kGeneral>
struct ForwardShape : SplitShape<kWidth, kRows, kKeys, kGeneral, 1> {
  using Cursor = QueryCursor<ForwardShape>;
  using OwnTurns = typename ForwardShape::SplitShape::OwnTurns;

  using Extra = Sources;

  static __device__ __forceinline__ void consume(Cursor cursor) {
    const AttentionCall& call = cursor.arguments.call;
    const OwnTurns turns(cursor.warp / 4);
    while (cursor.open_next_tile()) {
      float sums[kWidth / 2] = {};
      ExactSoftmax softmax;
#pragma unroll 1
      while (step(cursor, turns, softmax, sums)) continue;
      const auto [sequence, head, first] = cursor.tile();
      const int row = first + 16 * cursor.warp + lane_row(), rows_left = sequence.queries - row;
      const float2 factors = close_rows(call, softmax, cursor.score_unit(), head,
                                        sequence.statistic(call.size, head, row), rows_left);
      store_sums(sums, factors, call.out,
                 call.out.offset(sequence.batch, head, sequence.query_start + row), rows_left,
                 call.size.value_depth);
    }
  }

  // Returns whether the tile has more.
  static __device__ __forceinline__ bool step(Cursor& cursor, const OwnTurns& turns,
                                              ExactSoftmax& softmax, float (&sums)[kWidth / 2]) {
    QueryRings& rings = cursor.rings;
    float scores[kKeys / 2];
    SlabScores<kWidth, kKeys / 2> slabs;
    rings.keys.await_full();
    turns.await();
    start_scores<kWidth>(slabs, cursor.held(0), cursor.template keys<false>());
    turns.pass();
    cute::warpgroup_wait<0>();
    join_scores(scores, slabs);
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
    add_rows<kWidth % 128 ? 64 : 128>(sums, scores, cursor.template values<true>(), rings.values,
                                      turns, corrections);
    return has_more;
  }
};

}  // namespace

void forward_on_hopper(const Context& context, const HopperForwardParams& params) {
  const auto& [call, pieces, tiling] = params;
  const auto offer = [&]<class... Shape>(Shape...) {
    return (launch_split<Shape>(context, call, Dropout(call), tiling, pieces,
                                sources_of_queries(call)) ||
            ...);
  };
  require(offer(ForwardShape<64, 128, 128, false>(), ForwardShape<64, 128, 96, true>(),
                ForwardShape<128, 128, 64, false>(), ForwardShape<128, 128, 64, true>(),
                ForwardShape<192, 128, 32, false>(), ForwardShape<192, 128, 32, true>(),
                ForwardShape<256, 64, 32, false>(), ForwardShape<256, 64, 32, true>()),
          "a configuration that was compiled");
}

}  // namespace hpc::attention::wide
