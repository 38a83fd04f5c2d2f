// The gradients of q and of the mask, in a block that holds queries and the output's gradient.
#pragma once

#include "attention/rows.cuh"
#include "attention/slopes.cuh"
#include "attention/sm90/query_kernel.cuh"

namespace hpc::attention::sm90 {

template <class T, int kDepth, int kKeys, bool kGeneral>
struct QueryGradientShape : QueryShape<T, kDepth, 128, kKeys, kGeneral, 2> {
  using Cursor = QueryCursor<QueryGradientShape>;

  struct Extra {
    Heads q_grad;
    Planes mask_grad;
    const float* deltas;
  };

  static __device__ __forceinline__ void consume(Cursor cursor) {
    const AttentionCall& call = cursor.arguments.call;
    const Extra& extra = cursor.arguments.extra;
    const Turns<2> turns(cursor.warp / 4);
    const auto own_row = [&] { return cursor.tile().first + 16 * cursor.warp + lane_row(); };
    float sums[kDepth / 2];
    while (cursor.open_next_tile()) {
      const auto statistics = [&](int row) {
        const Sequence& sequence = cursor.tile().sequence;
        return RowStatistics::load(call, extra.deltas,
                                   sequence.statistic(call.size, cursor.tile().head, row),
                                   row < sequence.queries, kGeneral);
      };
      const RowStatistics rows[2] = {statistics(own_row()), statistics(own_row() + 8)};
#pragma unroll 1
      for (bool adds = false; step(cursor, turns, rows, sums, adds);) adds = true;
      const auto [sequence, head, first] = cursor.tile();
      const float scale = call.scoring.scale;
      store_rows<T>(sums, {scale, scale}, extra.q_grad,
                    extra.q_grad.offset(sequence.batch, head, sequence.query_start + own_row()),
                    sequence.queries - own_row(), call.size.depth);
    }
  }

  // Returns whether the tile has more.
  static __device__ __forceinline__ bool step(Cursor& cursor, const Turns<2>& turns,
                                              const RowStatistics (&rows)[2],
                                              float (&sums)[kDepth / 2], bool adds) {
    float scores[kKeys / 2], grads[kKeys / 2];
    QueryRings& rings = cursor.rings;
    turns.await();
    rings.keys.await_full();
    start_product<T, kDepth>(scores, cursor.held(0), cursor.template keys<false>(), false);
    rings.values.await_full();
    start_product<T, kDepth>(grads, cursor.held(1), cursor.template values<false>(), false);
    turns.pass();
    const bool has_more = cursor.step();
    cute::warpgroup_wait<0>();
    pin(scores);
    pin(grads);
    release(rings.values);
    if (!has_more) release(rings.held);

    cursor.make_scores(scores);
    const Slopes<kGeneral> slopes(cursor.arguments.call.scoring);
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      const RowStatistics& row = rows[half_of(i)];
      scores[i] = slopes.weight(scores[i], row.offset, row.peak) * slopes.through_cap(scores[i]);
    }
    const Dropout& dropout = cursor.arguments.dropout;
    if (kGeneral && dropout.is_on()) {
      drop<false>(scores, dropout, cursor.tile().sequence.batch, cursor.place(),
                  [](float weight) { return -weight; });
    }
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i)
      grads[i] = slopes.slope(scores[i], grads[i], rows[half_of(i)].delta);
    const Planes& mask_grad = cursor.arguments.extra.mask_grad;
    if (kGeneral && mask_grad.data)
      add_to_mask_gradient(grads, mask_grad, cursor.tile().sequence, cursor.place());

    HeldOperand<kKeys> rounded;
    rounded.template round<T>(grads);
    pin(rounded.words);
    start_product<T, kKeys>(sums, rounded, cursor.template keys<true>(), adds);
    cute::warpgroup_wait<0>();
    pin(sums);
    pin(rounded.words);
    release(rings.keys);
    return has_more;
  }
};

}  // namespace hpc::attention::sm90
