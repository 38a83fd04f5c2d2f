// Backward for plain scores, to a depth of 128. The gradients of k and v are those of a problem
// whose queries and keys have changed places, so both kernels are the one that holds queries.
#include "attention/row_passes.h"
#include "attention/wide/sm90/products.cuh"

namespace hpc::attention::wide {
namespace {

template <int kWidth, int kRows, int kStep, bool kHoldsKeys>
struct GradientShape : SplitShape<kWidth, kRows, kStep, false, 2> {
  using Cursor = QueryCursor<GradientShape>;

  struct Extra {
    const float* deltas;
    Heads gradients[2];  // Of q; or of k and v.
    int depths[2];
  };

  // A lane has the statistics of its two rows or, for the whole warp, of two streamed queries.
  static __device__ __forceinline__ ExactStatistics statistics(const Cursor& cursor, int which) {
    const AttentionCall& call = cursor.arguments.call;
    const auto [sequence, head, first] = cursor.tile();
    const int query = kHoldsKeys ? cursor.place().key + threadIdx.x % kWarpSize + kWarpSize * which
                                 : first + 16 * cursor.warp + lane_row() + 8 * which;
    if (query >= (kHoldsKeys ? sequence.keys : sequence.queries)) return {};
    const int64_t lane = int64_t{sequence.batch} * call.size.heads + head;
    const int64_t index = kHoldsKeys ? lane * call.size.keys + sequence.key_start + query
                                     : sequence.statistic(call.size, head, query);
    return {call.lse[index], cursor.arguments.extra.deltas[index]};
  }

  static __device__ __forceinline__ void consume(Cursor cursor) {
    const typename GradientShape::OwnTurns turns(cursor.warp / 4);
    const float scale = cursor.score_unit();
    QueryRings& rings = cursor.rings;
    while (cursor.open_next_tile()) {
      float sums[kWidth / 2] = {}, value_sums[kWidth / 2] = {};
      ExactStatistics own[2];
      if (!kHoldsKeys) own[0] = statistics(cursor, 0), own[1] = statistics(cursor, 1);
#pragma unroll 1
      for (bool has_more = true; has_more;) {
        float scores[kStep / 2], grads[kStep / 2];
        SlabScores<kWidth, kStep / 2> score_slabs;
        float grad_slabs[1][kStep / 2];
        has_more = cursor.step();
        if (kHoldsKeys) own[0] = statistics(cursor, 0), own[1] = statistics(cursor, 1);
        rings.keys.await_full();
        rings.values.await_full();
        turns.await();
        start_scores<kWidth, kHoldsKeys>(score_slabs, cursor.held(0),
                                         cursor.template keys<false>());
        start_scores<kWidth, kHoldsKeys>(grad_slabs, cursor.held(1),
                                         cursor.template values<false>());
        turns.pass();
        cute::warpgroup_wait<0>();
        join_scores(scores, score_slabs);
        join_scores(grads, grad_slabs);
        if (!kHoldsKeys) release(rings.values);
        if (!has_more) release(rings.held);
        cursor.make_scores(scores);
        weigh(scores, grads, own, scale);
        if (kHoldsKeys) {
          add_rows<kHoldsKeys ? 64 : kWidth>(value_sums, scores, cursor.template values<true>(),
                                             rings.values, turns);
          pin(grads);
        }
        add_rows<kHoldsKeys ? 64 : kWidth>(sums, grads, cursor.template keys<true>(), rings.keys,
                                           turns);
      }
      store(cursor, sums, scale, 0);
      if (kHoldsKeys) store(cursor, value_sums, 1.0f, 1);
    }
  }

  // Leaves the weights in `scores`, and their slopes in `grads`.
  static __device__ __forceinline__ void weigh(float (&scores)[kStep / 2],
                                               float (&grads)[kStep / 2],
                                               const ExactStatistics (&own)[2], float scale) {
    ExactStatistics columns[2] = {};
#pragma unroll
    for (int i = 0; i < kStep / 2; ++i) {
      if (kHoldsKeys && half_of(i) == 0) {
        const ExactStatistics& source = own[column_of(i) / kWarpSize];
        const int lane = column_of(i) % kWarpSize + lane_column();
        columns[i % 2] = {__shfl_sync(kFullWarp, source.lse, lane),
                          __shfl_sync(kFullWarp, source.delta, lane)};
      }
      const ExactStatistics& query = kHoldsKeys ? columns[i % 2] : own[half_of(i)];
      // Rounded, as the peak within the logarithm was.
      scores[i] = query.weight(__fmul_rn(scores[i], scale));
      grads[i] = scores[i] * (grads[i] - query.delta);
    }
  }

  static __device__ __forceinline__ void store(const Cursor& cursor, float (&sums)[kWidth / 2],
                                               float factor, int tensor) {
    const auto [sequence, head, first] = cursor.tile();
    // Tokens outside all sequences may hold anything.
#pragma unroll
    for (float& sum : sums) sum = sequence.keys ? sum : 0.0f;
    const Heads& target = cursor.arguments.extra.gradients[tensor];
    const int row = first + 16 * cursor.warp + lane_row();
    store_sums(sums, {factor, factor}, target,
               target.offset(sequence.batch, head, sequence.query_start + row),
               sequence.queries - row, cursor.arguments.extra.depths[tensor]);
  }
};

template <int kWidth, int kRows, int kStep>
void backward_at(const Context& context, const HopperBackwardParams& params) {
  const auto& [call, pieces, queries, keys, q, k, v, grad] = params;
  AttentionCall own = call.forward;
  const int depth = own.size.depth, value_depth = own.size.value_depth;
  open_rows(context, call, {});
  split_heads(context, kWidth,
              {{{own.q, q, depth},
                {own.k, k, depth},
                {own.v, v, value_depth},
                {call.grad, grad, value_depth}}});
  own.q = q.heads, own.k = k.heads, own.v = v.heads;
  own.size.kv_heads = own.size.heads;
  own.size.depth = own.size.value_depth = kSplitParts * kWidth;
  bool found = launch_queries<GradientShape<kWidth, kRows, kStep, false>>(
      context, own, queries, pieces, {call.deltas, {call.q_grad}, {depth}}, grad.heads);

  own.q = k.heads, own.k = q.heads, own.v = grad.heads;
  std::swap(own.size.queries, own.size.keys);
  std::swap(own.offsets.queries, own.offsets.keys);
  std::swap(own.scoring.band.left, own.scoring.band.right);
  found &= launch_queries<GradientShape<kWidth, kRows, kStep, true>>(
      context, own, keys, pieces, {call.deltas, {call.k_grad, call.v_grad}, {depth, value_depth}},
      v.heads);
  require(found, "a configuration that was compiled");
}

}  // namespace

void backward_on_hopper(const Context& context, const HopperBackwardParams& params) {
  dispatch_value<64, 128>(params.keys.depth, [&]<int kWidth>() {
    backward_at<kWidth, kWidth == 64 ? 128 : 64, kWidth == 64 ? 64 : 32>(context, params);
  });
}

}  // namespace hpc::attention::wide
