// The forward pass. A warpgroup has 64 queries. In each step it starts two products, the next keys'
// scores and the last weights' values, and takes the softmax while the other warpgroups' run. The
// steps form one stream across tiles, so the tensor cores do not drain between them.
#pragma once

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include "attention/forward/sm90/forward.h"
#include "attention/rows.cuh"
#include "attention/sm90/query_kernel.cuh"
#include "attention/sm90/staged_rows.cuh"
#include "attention/softmax.cuh"

namespace hpc::attention::sm90 {

template <class Shape>
struct ForwardGroup {
  using T = typename Shape::T;
  static constexpr int kDepth = Shape::kDepth, kKeys = Shape::kKeys;
  // Dropout draws while the warp would wait for the scores, if registers can hold its choices.
  static constexpr bool kDrawsEarly = kDepth <= 128;

  QueryCursor<Shape>& cursor;
  // As members they would make an object so large that the compiler keeps it in memory.
  float (&scores)[kKeys / 2];
  HeldOperand<kKeys>& weights;
  uint32_t (&kept)[kKeys / 4];
  float (&sums)[kDepth / 2];
  const Turns<Shape::kGroups> turns{cursor.warp / 4};
  RunningSoftmax softmax;
  bool has_more;

  __device__ __forceinline__ void run() {
    if (!cursor.open_next_tile()) return;
    turns.await();
    start_scores();
    turns.pass();
    await_scores<0>();
    weigh<true>();
    round_weights();
    for (;;) {
      bool adds = false;
#pragma unroll 1
      for (; has_more; adds = true) {
        start_both(adds);
        const bool moved = weigh<false>();
        await_values();
        if (moved) softmax.correct(sums);
        round_weights();
      }
      // Closing the rows now delays the turn, but frees the registers that the deepest sums need.
      const RunningSoftmax finished = softmax;
      const float2 early = kDepth > 128 ? close(finished, 0) : float2{};
      const auto store_tile = [&] { store(kDepth > 128 ? early : close(finished, 1)); };
      if (!cursor.open_next_tile()) {
        start_values(adds);
        await_values();
        store_tile();
        if (Shape::kStagesOutput) cute::tma_store_wait<0>();
        return;
      }
      start_both(adds);
      weigh<true>();
      await_values();
      round_weights();
      store_tile();
    }
  }

  __device__ __forceinline__ void start_scores() {
    cursor.rings.keys.await_full();
    start_product<T, kDepth>(scores, cursor.held(0), cursor.template keys<false>(), false);
  }

  __device__ __forceinline__ void start_values(bool adds) {
    cursor.rings.values.await_full();
    start_product<T, kKeys>(sums, weights, cursor.template values<true>(), adds);
  }

  // Returns once the scores are there.
  __device__ __forceinline__ void start_both(bool adds) {
    pin(sums);
    pin(weights.words);
    turns.await();
    start_scores();
    start_values(adds);
    turns.pass();
    await_scores<1>();
  }

  __device__ __forceinline__ bool drops() const {
    return Shape::kGeneral && cursor.arguments.dropout.is_on();
  }

  __device__ __forceinline__ void draw() {
    draw_kept<false>(kept, cursor.arguments.dropout, cursor.tile().sequence.batch, cursor.place());
  }

  template <int kLaterProducts>
  __device__ __forceinline__ void await_scores() {
    if (Shape::kGeneral) has_more = cursor.step();
    if (kDrawsEarly && drops()) draw();
    cute::warpgroup_wait<kLaterProducts>();
  }

  __device__ __forceinline__ void round_weights() {
    weights.template round<T>(scores);
    if (!drops()) return;
    if (!kDrawsEarly) draw();
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) weights.words[i] &= kept[i];
  }

  __device__ __forceinline__ void await_values() {
    cute::warpgroup_wait<0>();
    pin(sums);
    pin(weights.words);
    release(cursor.rings.values);
  }

  template <bool kFirst>
  __device__ __forceinline__ bool weigh() {
    pin(scores);
    release(cursor.rings.keys);
    if (!Shape::kGeneral) has_more = cursor.step();
    if (!has_more) release(cursor.rings.held);
    cursor.make_scores(scores);
    const bool moved = softmax.template weigh<kFirst>(scores, cursor.score_unit() * kLog2E);
    pin(scores);
    // This loop keeps ptxas from mixing the exponentials with what follows, for which the deepest
    // sums leave no registers. Other depths lose 5% by it.
    if (kDepth > 128 && has_more) cursor.rings.keys.await_full();
    return moved;
  }

  __device__ __forceinline__ float2 close(const RunningSoftmax& rows, int back) const {
    const AttentionCall& call = cursor.arguments.call;
    const auto [sequence, head, first] = cursor.tile(back);
    const int row = first + 16 * cursor.warp + lane_row();
    return close_rows(call, rows, cursor.score_unit(), head,
                      sequence.statistic(call.size, head, row), sequence.queries - row);
  }

  // The tile before the open one.
  __device__ __forceinline__ void store(float2 factors) const {
    const AttentionCall& call = cursor.arguments.call;
    const auto [sequence, head, first] = cursor.tile(1);
    const int own = 16 * cursor.warp, row = first + own + lane_row();
    if constexpr (Shape::kStagesOutput) {
      const HeadsMap& target = cursor.arguments.extra.out;
      store_staged_rows<T, Shape::kRows>(
          sums, factors, cursor.shared.boxes(), own, target,
          target.place(sequence.batch, head, sequence.query_start, sequence.queries, first + own));
    } else {
      store_rows<T>(sums, factors, call.out,
                    call.out.offset(sequence.batch, head, sequence.query_start + row),
                    sequence.queries - row, call.size.value_depth);
    }
  }
};

// For the mask, or else for the output, where there is room.
constexpr int forward_boxes(int depth, bool general) {
  if (general) return depth > 128 ? 2 : depth > 64 ? 4 : 6;
  return depth > 128 ? 0 : ceil_div(depth, kSlabColumns);
}

template <class T, int kDepth, int kRows, int kKeys, bool kGeneral>
struct ForwardShape
    : QueryShape<T, kDepth, kRows, kKeys, kGeneral, 1, forward_boxes(kDepth, kGeneral)> {
  static constexpr bool kStagesOutput = !kGeneral && ForwardShape::kBoxes > 0;

  struct Extra {
    HeadsMap out;
  };

  static __device__ __forceinline__ void consume(QueryCursor<ForwardShape> cursor) {
    HeldOperand<kKeys> weights;
    uint32_t kept[kKeys / 4];
    float scores[kKeys / 2], sums[kDepth / 2];
    ForwardGroup<ForwardShape>{cursor, scores, weights, kept, sums}.run();
  }
};

template <class T, int kDepth>
void forward_at(const Context& context, const ForwardParams& params) {
  const AttentionCall& call = params.call;
  const HeadsMap out = HeadsMap::of_queries(call, call.out, call.size.value_depth, 16);
  const auto offer = [&]<class Shape>(Shape) {
    return launch_queries<Shape>(context, call, params.tiling, params.pieces, {out});
  };
  constexpr int kGeneralKeys = kDepth == 256 ? 48 : kDepth > 64 ? 96 : 128;
  bool found = offer(ForwardShape<T, kDepth, 128, kDepth == 256 ? 80 : 128, false>()) ||
               offer(ForwardShape<T, kDepth, 128, kGeneralKeys, true>());
  if constexpr (kDepth == 64) found = found || offer(ForwardShape<T, kDepth, 192, 128, false>());
  require(found, "a configuration that was compiled");
}

}  // namespace hpc::attention::sm90
