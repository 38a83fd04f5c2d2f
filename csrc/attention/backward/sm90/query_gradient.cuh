// The gradients of q and of the mask, in a block that holds queries and the output's gradient.
#pragma once

#include "attention/backward/sm90/backward.h"
#include "attention/rows.cuh"
#include "attention/slopes.cuh"
#include "attention/sm90/query_kernel.cuh"

namespace hpc::attention::sm90 {

constexpr int gradient_boxes(int depth, bool general) {
  if (!queries_find_deltas(depth)) return general ? 2 : 0;
  return general ? 4 : ceil_div(depth, kSlabColumns);
}

template <class T, int kDepth, int kKeys, bool kGeneral>
struct QueryGradientShape
    : QueryShape<T, kDepth, 128, kKeys, kGeneral, 2, gradient_boxes(kDepth, kGeneral)> {
  using Shape = QueryGradientShape;
  using Cursor = QueryCursor<Shape>;
  static constexpr bool kOpensTiles = queries_find_deltas(kDepth);
  // Whether products run on during the exponentials and into the next step. Deeper heads lose by
  // it.
  static constexpr bool kRunsOn = kDepth == 64;

  struct Extra {
    HeadsMap opening;  // The output.
    Heads q_grad;
    Planes mask_grad;
    const float* lse_grad;
    float* deltas;
  };

  static __device__ __forceinline__ void consume(Cursor cursor) {
    const AttentionCall& call = cursor.arguments.call;
    const Extra& extra = cursor.arguments.extra;
    const Turns<2> turns(cursor.warp / 4);
    const auto own_row = [&] { return cursor.tile().first + 16 * cursor.warp + lane_row(); };
    float sums[kDepth / 2];
    while (cursor.open_next_tile()) {
      RowStatistics rows[2];
      open_rows(cursor, own_row(), rows);
#pragma unroll 1
      for (bool adds = false; step(cursor, turns, rows, sums, adds);) adds = true;
      if (kRunsOn) await_sums(cursor.rings, sums);
      const auto [sequence, head, first] = cursor.tile();
      const float scale = call.scoring.scale;
      store_rows<T>(sums, {scale, scale}, extra.q_grad,
                    extra.q_grad.offset(sequence.batch, head, sequence.query_start + own_row()),
                    sequence.queries - own_row(), call.size.depth);
    }
  }

  static __device__ __forceinline__ void open_rows(Cursor& cursor, int row,
                                                   RowStatistics (&rows)[2]) {
    const AttentionCall& call = cursor.arguments.call;
    const Extra& extra = cursor.arguments.extra;
    const Sequence& sequence = cursor.tile().sequence;
    const int64_t index = sequence.statistic(call.size, cursor.tile().head, row);
    const int rows_left = sequence.queries - row;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool exists = 8 * half < rows_left;
      rows[half] = RowStatistics::load(call, extra.deltas, index + 8 * half, exists, kGeneral);
      if (kOpensTiles)
        rows[half].delta = exists && extra.lse_grad ? -extra.lse_grad[index + 8 * half] : 0.0f;
    }
    if constexpr (kOpensTiles) {
      const float2 dots = dot_rows(cursor);
      const float first = rows[0].delta += dots.x, second = rows[1].delta += dots.y;
      const int below = threadIdx.x % 4 * 8;
      if (below < min(rows_left, 16)) extra.deltas[index + below] = below ? second : first;
    }
  }

  // Of the output and its gradient, for the lane's two rows. Both have the same swizzle.
  static __device__ __forceinline__ float2 dot_rows(Cursor& cursor) {
    Pipeline& ring = cursor.rings.boxes;
    const char* grads = cursor.shared.held[cursor.rings.held.stage()][1];
    const int own = (16 * cursor.warp + lane_row()) * kBoxBytes + threadIdx.x % 8 * 16;
    float dots[4] = {};
#pragma unroll 1
    for (int slab = 0; slab < Shape::kSlabs; ++slab, grads += Shape::kRowBoxBytes) {
      ring.await_full();
      const char* outs = cursor.shared.boxes() + ring.stage() * Shape::kRowBoxBytes;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int offset = (own ^ i % 2 * 64) + i / 2 * 8 * kBoxBytes;
        const auto out = Pack<T>::load(reinterpret_cast<const T*>(outs + offset)),
                   grad = Pack<T>::load(reinterpret_cast<const T*>(grads + offset));
#pragma unroll
        for (int j = 0; j < kPackSize<T>; ++j) dots[i] = fmaf(out[j], grad[j], dots[i]);
      }
      __syncwarp();
      release(ring);
    }
    const auto add = [](float a, float b) { return a + b; };
    return {join_in_row(dots[0] + dots[1], add), join_in_row(dots[2] + dots[3], add)};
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
    const auto free_grads_factors = [&] {
      pin(grads);
      release(rings.values);
      if (!has_more) release(rings.held);
    };
    const Dropout& dropout = cursor.arguments.dropout;
    const bool drops = kGeneral && dropout.is_on();
    uint32_t kept[kKeys / 4];
    if (drops) draw_kept<false>(kept, dropout, cursor.tile().sequence.batch, cursor.place());
    cute::warpgroup_wait<kRunsOn>();
    if (!kRunsOn) free_grads_factors();
    pin(scores);
    if (kRunsOn) rings.keys.release_previous(adds);
    cursor.make_scores(scores);
    weigh(cursor, rows, scores);
    if constexpr (kRunsOn) {
      pin(scores);
      // This loop keeps ptxas from moving the exponentials behind the wait.
      rings.keys.await_full();
      cute::warpgroup_wait<0>();
      free_grads_factors();
    }
    if (drops) {
      const float rescale = cursor.arguments.call.scoring.dropout.rescale;
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i)
        grads[i] = kept[i / 2] >> i % 2 * 31 & 1 ? grads[i] * rescale : 0.0f;
    }
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) grads[i] = scores[i] * (grads[i] - rows[half_of(i)].delta);
    const Planes& mask_grad = cursor.arguments.extra.mask_grad;
    if (kGeneral && mask_grad.data)
      add_to_mask_gradient(grads, mask_grad, cursor.tile().sequence, cursor.place());

    HeldOperand<kKeys> rounded;
    rounded.template round<T>(grads);
    pin(rounded.words);
    start_product<T, kKeys>(sums, rounded, cursor.template keys<true>(), adds);
    rings.keys.advance();
    if (!kRunsOn) await_sums(rings, sums);
    return has_more;
  }

  static __device__ __forceinline__ void await_sums(QueryRings& rings, float (&sums)[kDepth / 2]) {
    cute::warpgroup_wait<0>();
    pin(sums);
    rings.keys.release_previous();
  }

  // Turns scores into weights, times the cap's derivative.
  static __device__ __forceinline__ void weigh(const Cursor& cursor, const RowStatistics (&rows)[2],
                                               float (&scores)[kKeys / 2]) {
    const Scoring& scoring = cursor.arguments.call.scoring;
    if (kGeneral && (scoring.softcap != 0.0f || scoring.mask.is_additive())) {
      const Slopes<true> slopes(scoring);
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) {
        const RowStatistics& row = rows[half_of(i)];
        scores[i] = slopes.weight(scores[i], row.offset, row.peak) * slopes.through_cap(scores[i]);
      }
    } else {
      const float gain = cursor.score_unit() * kLog2E;
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i)
        scores[i] = fast_exp2(fmaf(scores[i], gain, rows[half_of(i)].offset));
    }
  }
};

}  // namespace hpc::attention::sm90
