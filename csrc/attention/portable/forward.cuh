// The forward pass.
#pragma once

#include "attention/portable/query_walk.cuh"
#include "attention/softmax.cuh"

namespace hpc::attention::portable {

template <class Shape>
struct Forward : QueryShape<Shape, 1> {
  using T = typename Shape::T;
  static constexpr int kBands = Shape::kBands;

  static __device__ __forceinline__ void run(const Arguments<AttentionCall>& arguments,
                                             const Tile& tile) {
    const AttentionCall& call = arguments.call;
    const float unit = Shape::kGeneral ? 1.0f : call.scoring.scale;
    QueryWalk<Forward> walk(call, tile);
    walk.hold(0, call.q, call.size.depth);
    walk.fetch_keys(Step::kThis);

    typename Shape::Sums sums = {};
    RunningSoftmax softmax[kBands];
    // A first step that sees nothing, so that the loop needs no first step of its own.
    float hidden[4] = {-INFINITY, -INFINITY, -INFINITY, -INFINITY};
    softmax[0].template weigh<true>(hidden, 1.0f);
    softmax[kBands - 1] = softmax[0];

#pragma unroll 1
    do {
      await_copies();
      typename Shape::Scores scores = {};
      walk.find_scores(scores, [&] { walk.fetch_values(Step::kThis); });
      await_copies();
      walk.fetch_keys(Step::kNext);
      typename Shape::Rounded weights;
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        if (softmax[band].template weigh<false>(scores[band], unit * kLog2E))
          softmax[band].correct(sums[band]);
        weights[band].template round<T>(scores[band]);
        if (Shape::drops(arguments.dropout)) {
          draw_pairs<false, Shape::kCount / 2>(
              arguments.dropout, tile.sequence.batch, walk.place(band),
              [&](int i, uint32_t kept) { weights[band].pair(2 * i) &= kept; });
        }
      }
      add_weighted_rows<T>(sums, weights, walk.values);
    } while (walk.advance());

#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      const int row = walk.row(band) + lane_row();
      const float2 factors = close_rows(call, softmax[band], unit, tile.lane,
                                        tile.sequence.statistic(call.size, tile.lane, row),
                                        tile.sequence.queries - row);
      walk.own(call.out, call.size.value_depth).store(sums[band], factors, walk.row(band));
    }
  }
};

}  // namespace hpc::attention::portable
