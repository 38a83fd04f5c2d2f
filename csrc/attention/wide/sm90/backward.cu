// The gradients of k and v are those of a problem whose queries and
// keys have changed places, so both kernels are the one that holds queries.
#include "attention/wide/sm90/halves.cuh"
#include "attention/wide/sm90/products.cuh"
#include "attention/wide/statistics.cuh"

namespace hpc::attention::wide {
namespace {

// Has descriptors worked out in uniform registers when needed. Kept, they would take too many.
template <class Stage>
__device__ __forceinline__ Stage anew(const Stage& stage) {
  return {{uint32_t(uniform(stage.address.start_and_square_stride))}};
}

template <int kWidth, bool kGeneral>
struct GradientShape
    : SplitShape<kWidth, kWidth == 64 ? 128 : 64, kWidth == 64 ? 64 : 32, kGeneral, 2> {
  static constexpr int kCount = GradientShape::kKeys / 2;
  static constexpr int kProducerRegisters = kWidth == 64 ? 56 : 160;
  static constexpr int kConsumerRegisters = kWidth == 64 ? 224 : 256;
  using OwnHalves = Halves<GradientShape::kMayHalve ? 2 * kCount : 8>;

  struct Shared : GradientShape::SplitShape::Shared {
    typename OwnHalves::Shared halves;
    StreamedStatistics<2 * kCount> statistics[GradientShape::kStages];
  };

  struct Extra : Sources {
    DeltaTensors rows;
    Refined refined;
    Heads gradients[2];  // Of q; or of k and v.
    Planes mask_grad;
  };

  // The products of both held tensors with the step's rows.
  template <bool kTransposed, class Cursor, class OwnTurns>
  static __device__ __forceinline__ void multiply(Cursor& cursor, const OwnTurns& turns,
                                                  OwnHalves& halves, float (&scores)[kCount],
                                                  float (&grads)[kCount]) {
    SlabScores<kWidth, kCount> score_slabs;
    float grad_slabs[1][kCount];
    const auto held = [&](int tensor) {
      return kWidth == 64 ? cursor.held(tensor) : anew(cursor.held(tensor));
    };
    cursor.rings.keys.await_full();
    cursor.rings.values.await_full();
    turns.await();
    start_scores<kWidth, kTransposed>(score_slabs, held(0), anew(cursor.template keys<false>()));
    start_scores<kWidth, kTransposed>(grad_slabs, held(1), anew(cursor.template values<false>()));
    turns.pass();
    cute::warpgroup_wait<0>();
    join_scores(scores, score_slabs);
    join_scores(grads, grad_slabs);
    if constexpr (GradientShape::kMayHalve) {
      if (cursor.arguments.cluster > 1)
        halves.add(cursor.shared.halves, cursor.warp, scores, grads);
    }
  }

  template <class Cursor>
  static __device__ __forceinline__ void store(const Cursor& cursor, float (&sums)[kWidth / 2],
                                               float2 factors, int tensor) {
    const auto [sequence, head, first] = cursor.tile();
    // Tokens outside all sequences may hold anything.
#pragma unroll
    for (float& sum : sums) sum = sequence.keys ? sum : 0.0f;
    const Heads& target = cursor.arguments.extra.gradients[tensor];
    const int row = first + 16 * cursor.warp + lane_row(), column = GradientShape::first_column();
    store_sums(sums, factors, target,
               target.offset(sequence.batch, head, sequence.query_start + row) + column,
               sequence.queries - row, cursor.arguments.extra.held[tensor].depth - column);
  }
};

template <int kWidth, bool kGeneral>
struct QueryGradient : GradientShape<kWidth, kGeneral> {
  using Base = GradientShape<kWidth, kGeneral>;

  static constexpr int kLoadsAhead = kWidth == 64 ? 4 : 16;

  static __device__ __forceinline__ void consume(QueryCursor<QueryGradient> cursor) {
    const typename Base::OwnTurns turns(cursor.warp / 4);
    typename Base::OwnHalves halves;
    const AttentionCall& call = cursor.arguments.call;
    const auto& extra = cursor.arguments.extra;
    QueryRings& rings = cursor.rings;
    const auto row = [&] { return cursor.tile().first + 16 * cursor.warp + lane_row(); };
    while (cursor.open_next_tile()) {
      const QueryTile& tile = cursor.tile();
      float sums[kWidth / 2] = {}, centres[kWidth / 2] = {};
      HeldStatistics statistics(call, extra.rows, tile.sequence, tile.head, row());
#pragma unroll 1
      for (bool has_more = true; has_more;) {
        float scores[Base::kCount], grads[Base::kCount];
        has_more = cursor.step();
        Base::template multiply<false>(cursor, turns, halves, scores, grads);
        release(rings.values);
        if (!has_more) release(rings.held);
        cursor.make_scores(scores);
        HeldOperand<Base::kKeys> weights;
        statistics.weigh<kGeneral>(scores, grads, weights.words, cursor.score_unit(), call.scoring,
                                   cursor.arguments.dropout, tile.sequence.batch, cursor.place());
        if (kGeneral && extra.mask_grad.data && !Base::half())
          add_to_mask_sums(grads, extra.mask_grad, extra.refined, tile.sequence, cursor.place());
        const auto keys = anew(cursor.template keys<true>());
        pin(weights.words);
        pin(centres);
        start_product<bf16, Base::kKeys>(centres, weights, keys, true);
        add_rows<kWidth>(sums, grads, keys, rings.keys, turns, {1.0f, 1.0f}, [&] {
          cute::warpgroup_wait<0>();
          pin(centres);
          pin(weights.words);
        });
      }
      const float2 factors =
          statistics.close(sums, centres, call, extra.rows.lse_grad, extra.refined, tile.head,
                           tile.sequence.statistic(call.size, tile.head, row()),
                           tile.sequence.queries - row(), !Base::half());
      Base::store(cursor, sums, factors, 0);
    }
  }
};

// The call, its tiles and the cursor have queries and keys swapped. The mask and dropout have not.
template <int kWidth, bool kGeneral>
struct KeyGradients : GradientShape<kWidth, kGeneral> {
  using Base = GradientShape<kWidth, kGeneral>;
  using Statistics = StreamedStatistics<Base::kKeys>;

  static constexpr int kSlice = kWidth == 96 ? 96 : 64;
  static constexpr int kLoadsAhead = kWidth == 64 ? 4 : 8;

  static __device__ __forceinline__ Sequence swapped(const Sequence& own) {
    return {own.batch, own.key_start, own.keys, own.query_start, own.queries};
  }

  static __device__ __forceinline__ auto states(const Scoring& scoring, const QueryTile& tile) {
    return [&](Range queries) {
      return state_of(scoring.mask, tile.sequence.batch, tile.head, queries, Base::rows_of(tile));
    };
  }

  static __device__ __forceinline__ typename Base::Walk walk(const Scoring& scoring,
                                                             const QueryTile& tile) {
    const Range keys = Base::rows_of(tile);
    return {tile.sequence.keys_seen(scoring.band, keys.begin, keys.end - 1), states(scoring, tile)};
  }

  // Two kinds of statistics come with the queries, and the third with the output's gradient.
  template <class Loader, class Fill>
  static __device__ __forceinline__ void around_fill(const Loader& loader, const QueryTile& tile,
                                                     int first, int tensor, Fill fill) {
    const AttentionSize& size = loader.arguments.call.size;
    const auto& extra = loader.arguments.extra;
    const int kind = 2 * tensor + loader.thread() / Base::kKeys;
    const int own = loader.thread() % Base::kKeys;
    const bool takes_part = kind < 2 + tensor;
    const int64_t lane = int64_t{tile.sequence.batch} * size.heads + tile.head;
    const float* source = Statistics::source(extra.refined, extra.rows.deltas, kind) +
                          lane * size.keys + tile.sequence.key_start + first;
    const float value = takes_part && first + own < tile.sequence.keys ? source[own] : 0.0f;
    fill();
    const Pipeline& ring = tensor ? loader.rings.values : loader.rings.keys;
    if (takes_part) loader.shared.statistics[ring.stage()].values[kind][own] = value;
  }

  static __device__ __forceinline__ void consume(QueryCursor<KeyGradients> cursor) {
    const typename Base::OwnTurns turns(cursor.warp / 4);
    typename Base::OwnHalves halves;
    const Scoring& scoring = cursor.arguments.call.scoring;
    QueryRings& rings = cursor.rings;
    while (cursor.open_next_tile()) {
      float key_sums[kWidth / 2] = {}, value_sums[kWidth / 2] = {};
#pragma unroll 1
      for (bool has_more = true; has_more;) {
        float scores[Base::kCount], grads[Base::kCount];
        Base::template multiply<true>(cursor, turns, halves, scores, grads);
        has_more = uniform(cursor.step());
        if (!has_more) release(rings.held);
        const Sequence& sequence = cursor.tile().sequence;
        const auto [head, key, row] = cursor.place();
        const ScorePlace place{head, row, key};
        if constexpr (kGeneral) {
          scale_and_cap<float>(scores, scoring);
          if (scoring.mask.exists())
            add_transposed_mask<float>(scores, scoring.mask, swapped(sequence), place);
          hide_outside_band(scores, scoring.band, sequence, cursor.place());
        } else {
          cursor.make_scores(scores);
        }
        cursor.shared.statistics[rings.keys.stage()].template weigh<kGeneral>(
            scores, grads, cursor.score_unit(), scoring, cursor.arguments.dropout, sequence.batch,
            place);
        pin(grads);
        add_rows<kSlice>(value_sums, scores, anew(cursor.template values<true>()), rings.values,
                         turns);
        pin(grads);
        add_rows<kSlice>(key_sums, grads, anew(cursor.template keys<true>()), rings.keys, turns);
      }
      Base::store(cursor, key_sums, {scoring.scale, scoring.scale}, 0);
      Base::store(cursor, value_sums, {scoring.dropout.rescale, scoring.dropout.rescale}, 1);
    }
  }
};

template <int kWidth, bool kGeneral>
void backward_at(const Context& context, const HopperBackwardParams& params) {
  const auto& [call, refined, pieces, queries, keys] = params;
  AttentionCall own = call.forward;
  const Dropout dropout(own);
  Sources sources = sources_of_queries(own, call.grad);
  bool found = launch_split<QueryGradient<kWidth, kGeneral>>(
      context, own, dropout, queries, pieces,
      {sources, DeltaTensors::of(call), refined, {call.q_grad}, call.mask_grad});

  std::swap(sources.held, sources.streamed);
  std::swap(own.size.queries, own.size.keys);
  std::swap(own.offsets.queries, own.offsets.keys);
  std::swap(own.scoring.band.left, own.scoring.band.right);
  found &= launch_split<KeyGradients<kWidth, kGeneral>>(
      context, own, dropout, keys, pieces,
      {sources, DeltaTensors::of(call), refined, {call.k_grad, call.v_grad}});
  require(found, "a configuration that was compiled");
}

}  // namespace

void backward_on_hopper(const Context& context, const HopperBackwardParams& params) {
  dispatch_value<64, 96, 128>(params.keys.depth, [&]<int kWidth>() {
    (params.keys.general ? backward_at<kWidth, true> : backward_at<kWidth, false>)(context, params);
  });
}

}  // namespace hpc::attention::wide
