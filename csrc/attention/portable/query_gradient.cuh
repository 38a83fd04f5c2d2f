// The deltas, and the gradients of q and of the mask, in a block that holds queries and the
// output's gradient.
#pragma once

#include "attention/delta.cuh"
#include "attention/portable/query_walk.cuh"
#include "attention/weights.cuh"

namespace hpc::attention::portable {

// The deepest heads have no register to spare, and leave them to a kernel before.
constexpr bool finds_deltas(int depth) { return depth <= 128; }

template <class Shape>
struct QueryGradient : QueryShape<Shape, 2> {
  using T = typename Shape::T;
  static constexpr int kBands = Shape::kBands, kCount = Shape::kCount;
  static constexpr bool kGeneral = Shape::kGeneral, kFindsDeltas = finds_deltas(Shape::kDepth);

  static __device__ __forceinline__ void run(const Arguments<BackwardCall>& arguments,
                                             const Tile& tile) {
    const BackwardCall& backward = arguments.call;
    const AttentionCall& call = backward.forward;
    const Sequence& sequence = tile.sequence;
    QueryWalk<QueryGradient> walk(call, tile);
    walk.hold(1, backward.grad, call.size.value_depth);
    walk.fetch_values(Step::kThis);
    walk.hold(0, call.q, call.size.depth);
    RowStatistics rows[kBands][2];
    if constexpr (kFindsDeltas) {
      const int row = walk.row() + lane_row(), rows_left = sequence.queries - row;
      const int64_t index = sequence.statistic(call.size, tile.lane, row);
#pragma unroll
      for (int i = 0; i < 2 * kBands; ++i) {
        const bool exists = 8 * i < rows_left;
        rows[i / 2][i % 2] = {
            RowStatistics::offset_of(exists ? call.lse[index + 8 * i] : -INFINITY), 0.0f,
            kGeneral && exists && call.peaks ? call.peaks[index + 8 * i] : 0.0f};
      }
      float deltas[2 * kBands];
      find_deltas<T, Shape::kDepth / 32>(
          deltas, DeltaTensors::of(backward),
          {sequence.batch, tile.lane, sequence.query_start + row, rows_left, index},
          call.size.value_depth);
#pragma unroll
      for (int i = 0; i < 2 * kBands; ++i) rows[i / 2][i % 2].delta = deltas[i];
    } else {
#pragma unroll
      for (int i = 0; i < 2 * kBands; ++i) {
        const int row = walk.row() + 8 * i + lane_row();
        rows[i / 2][i % 2] = RowStatistics::load(call, backward.deltas,
                                                 sequence.statistic(call.size, tile.lane, row),
                                                 row < sequence.queries, kGeneral);
      }
    }

    typename Shape::Sums sums = {};
#pragma unroll 1
    do {
      await_copies();
      typename Shape::Scores grads = {}, scores = {};
      add_dot_products<T, Shape::kLead>(grads, walk.held(1).from(walk.warp_row), walk.values,
                                        [&] { walk.fetch_keys(Step::kThis); });
      await_copies();
      walk.find_scores(scores, [&] { walk.fetch_values(Step::kNext); });
      typename Shape::Rounded slopes;
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        find_slopes(arguments, sequence, walk.place(band), rows[band], scores[band], grads[band]);
        slopes[band].template round<T>(grads[band]);
      }
      add_weighted_rows<T>(sums, slopes, walk.keys);
    } while (walk.advance());

    const float scale = call.scoring.scale;
#pragma unroll
    for (int band = 0; band < kBands; ++band)
      walk.own(backward.q_grad, call.size.depth).store(sums[band], {scale, scale}, walk.row(band));
  }

  // In place of the weights' gradients.
  static __device__ __forceinline__ void find_slopes(const Arguments<BackwardCall>& arguments,
                                                     const Sequence& sequence, ScorePlace place,
                                                     const RowStatistics (&rows)[2],
                                                     float (&scores)[kCount],
                                                     float (&grads)[kCount]) {
    const Scoring& scoring = arguments.call.forward.scoring;
    const Slopes<kGeneral> slopes(scoring);
    const auto weight = [&](int i) {
      return slopes.weight(scores[i], rows[half_of(i)].offset, rows[half_of(i)].peak);
    };
    if constexpr (Shape::kKind == Kind::kDropping) {
      // Clearing a gradient's upper half leaves under 2^-133 of it.
      draw_pairs<false, kCount / 2>(
          arguments.dropout, sequence.batch, place, [&](int i, uint32_t kept) {
#pragma unroll
            for (int j = 2 * i; j < 2 * i + 2; ++j) {
              const uint32_t bits =
                  __float_as_uint(grads[j]) & ((j % 2 ? kept : kept << 16) | 0xffff);
              grads[j] = weight(j) * fmaf(__uint_as_float(bits), scoring.dropout.rescale,
                                          -rows[half_of(j)].delta);
            }
          });
      return;
    }
    weigh_and_slope<kGeneral, false>(scores, grads, scoring, arguments.dropout, sequence.batch,
                                     place, weight, [&](int i) { return rows[half_of(i)].delta; });
    const Planes& mask_grad = arguments.call.mask_grad;
    if (kGeneral && mask_grad.data) add_to_mask_gradient(grads, mask_grad, sequence, place);
  }
};

}  // namespace hpc::attention::portable
