// The forward pass. A warpgroup has 64 queries. In each step it starts two products, the next keys'
// scores and the last weights' values, and takes the softmax while the other warpgroups' run. The
// steps form one stream across tiles, so the tensor cores do not drain between them.
#pragma once

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include "attention/forward/sm90/forward.h"
#include "attention/rows.cuh"
#include "attention/sm90/query_kernel.cuh"
#include "attention/softmax.cuh"

namespace hpc::attention::sm90 {

template <class Shape>
struct ForwardGroup {
  using T = typename Shape::T;
  static constexpr int kDepth = Shape::kDepth, kKeys = Shape::kKeys;

  QueryCursor<Shape>& cursor;
  // As members they would make an object so large that the compiler keeps it in memory.
  float (&scores)[kKeys / 2];
  HeldOperand<kKeys>& weights;
  float (&sums)[kDepth / 2];
  const Turns<Shape::kGroups> turns{cursor.warp / 4};
  RunningSoftmax softmax;
  bool has_more;

  __device__ __forceinline__ void run() {
    if (!cursor.open_next_tile()) return;
    turns.await();
    start_scores();
    turns.pass();
    cute::warpgroup_wait<0>();
    weigh<true>();
    weights.template round<T>(scores);
    for (;;) {
      bool adds = false;
#pragma unroll 1
      for (; has_more; adds = true) {
        start_both(adds);
        const bool moved = weigh<false>();
        await_values();
        if (moved) softmax.correct(sums);
        weights.template round<T>(scores);
      }
      // Closing the rows now delays the turn, but frees the registers that the deepest sums need.
      const RunningSoftmax finished = softmax;
      const float2 early = kDepth > 128 ? close(finished, 0) : float2{};
      const auto store_tile = [&] { store(kDepth > 128 ? early : close(finished, 1)); };
      if (!cursor.open_next_tile()) {
        start_values(adds);
        await_values();
        store_tile();
        return;
      }
      start_both(adds);
      weigh<true>();
      await_values();
      weights.template round<T>(scores);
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
    cute::warpgroup_wait<1>();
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
    has_more = cursor.step();
    if (!has_more) release(cursor.rings.held);
    cursor.make_scores(scores);
    const bool moved = softmax.template weigh<kFirst>(scores, cursor.score_unit() * kLog2E);
    const Dropout& dropout = cursor.arguments.dropout;
    if (Shape::kGeneral && dropout.is_on()) {
      drop<false>(scores, dropout, cursor.tile().sequence.batch, cursor.place(),
                  [](float) { return 0.0f; });
    }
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
    const int row = first + 16 * cursor.warp + lane_row();
    store_rows<T>(sums, factors, call.out,
                  call.out.offset(sequence.batch, head, sequence.query_start + row),
                  sequence.queries - row, call.size.value_depth);
  }
};

template <class T, int kDepth, int kRows, int kKeys, bool kGeneral>
struct ForwardShape : QueryShape<T, kDepth, kRows, kKeys, kGeneral, 1> {
  struct Extra {};

  static __device__ __forceinline__ void consume(QueryCursor<ForwardShape> cursor) {
    HeldOperand<kKeys> weights;
    float scores[kKeys / 2], sums[kDepth / 2];
    ForwardGroup<ForwardShape>{cursor, scores, weights, sums}.run();
  }
};

template <class T, int kDepth>
void forward_at(const Context& context, const ForwardParams& params) {
  const auto offer = [&]<class Shape>(Shape) {
    return launch_queries<Shape>(context, params.call, params.tiling, params.pieces, {});
  };
  constexpr int kGeneralKeys = kDepth == 256 ? 48 : kDepth > 64 ? 96 : 128;
  bool found = offer(ForwardShape<T, kDepth, 128, kDepth == 256 ? 80 : 128, false>()) ||
               offer(ForwardShape<T, kDepth, 128, kGeneralKeys, true>());
  if constexpr (kDepth == 64) found = found || offer(ForwardShape<T, kDepth, 192, 128, false>());
  require(found, "a configuration that was compiled");
}

}  // namespace hpc::attention::sm90
