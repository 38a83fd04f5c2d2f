// The gradients of k and v, in a block that holds them. Scores are transposed, a key to a row, so
// that weights and slopes feed the next products straight from registers.
#pragma once

#include "attention/portable/key_walk.cuh"
#include "attention/weights.cuh"

namespace hpc::attention::portable {

// As one predicated instruction, since a branch would part it from the products around it.
__device__ __forceinline__ float load_if(bool wanted, const float* source, float value) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.f32 %0, [%1]; }"
               : "+f"(value)
               : "l"(source), "r"(int{wanted}));
  return value;
}

// With `kPaired`, two warps have the same keys and one gradient each, which leaves them registers
// for twice the keys. The first hands its weights to the second.
template <class Shape, bool kPaired>
struct KeyGradients : Shape {
  using T = typename Shape::T;
  using Rows = typename Shape::Rows;
  using Scores = typename Shape::Scores;
  using Rounded = typename Shape::Rounded;
  static constexpr int kBands = Shape::kBands, kCount = Shape::kCount, kStep = Shape::kStep;
  static constexpr bool kGeneral = Shape::kGeneral, kHoldsKeys = true;
  static constexpr int kTeams = kPaired ? kWarps / 2 : kWarps, kHeld = kTeams * Shape::kWarpRows;

  struct Statistics {
    float offsets[kStep], deltas[kStep], peaks[kStep];
  };

  struct Shared {
    // Keys and values, then two stages of queries and of the output's gradient.
    char rows[2 * kHeld + 4 * kStep][Rows::kRowBytes];
    Statistics statistics[2];
    uint4 handed[kPaired ? kBands * kCount / 8 : 1][kPaired ? kTeams * kWarpSize : 1];
    Tile tile;
  };

  static __device__ __forceinline__ Rows held(int tensor) {
    return Rows{shared_address(block_memory())}.from(tensor * kHeld);
  }
  static __device__ __forceinline__ Rows streamed(int stage, int tensor) {
    return held(2).from((2 * stage + tensor) * kStep);
  }

  static __device__ __forceinline__ void run(const Arguments<BackwardCall>& arguments,
                                             const Tile& tile) {
    const BackwardCall& backward = arguments.call;
    const AttentionCall& call = backward.forward;
    const AttentionSize& size = call.size;
    const Sequence& sequence = tile.sequence;
    Statistics* statistics = block_memory<Shared>()->statistics;
    const int warp = warp_index();
    const int warp_key = warp % kTeams * Shape::kWarpRows, key = tile.first + warp_key;
    const bool is_second = kPaired && warp >= kTeams;

    KeyWalk<KeyGradients> walk(call, tile, arguments.parts);
    if (walk.has_step()) {
      const int head = unsigned(walk.head()) / unsigned(size.heads / size.kv_heads);
      of_keys<T>(call.k, sequence, head, size.depth).template copy<kHeld>(held(0), tile.first);
      of_keys<T>(call.v, sequence, head, size.value_depth)
          .template copy<kHeld>(held(1), tile.first);
      publish(statistics[0], fetch(backward, sequence, walk, 0));
    }
    // Rows past the last query have no weights in any case.
    Range clear = sequence.queries_seeing(call.scoring.band, key + Shape::kWarpRows - 1, key);
    if (clear.end == sequence.queries) clear.end += kStep;

    typename Shape::Sums sums = {}, k_sums = {};
#pragma unroll 1
    for (int stage = 0; walk.has_step(); stage ^= 1) {
      const ScorePlace place{walk.head(), walk.row(), key};
      const bool is_altered = walk.is_altered();
      walk.advance();
      await_copies();
      RowStatistics next;
      Scores products = {};
      Rounded rounded, factors;
      add_dot_products<T, Shape::kLead>(products, held(is_second).from(warp_key),
                                        streamed(stage, is_second),
                                        [&] { next = fetch(backward, sequence, walk, stage ^ 1); });
      if (is_second) {
        take(factors);
        find_slopes(call.scoring, statistics[stage], factors, products, rounded);
      } else {
        make_scores<Shape, true>(products, call.scoring, sequence, place, is_altered,
                                 place.row < clear.begin || place.row + kStep > clear.end);
        weigh(arguments, statistics[stage], sequence.batch, place, products, rounded, factors);
        if constexpr (kPaired) hand_over(factors);
      }
      add_weighted_rows<T>(sums, rounded, streamed(stage, !is_second));
      if constexpr (!kPaired) {
        Scores grads = {};
        add_dot_products<T>(grads, held(1).from(warp_key), streamed(stage, 1));
        find_slopes(call.scoring, statistics[stage], factors, grads, rounded);
        add_weighted_rows<T>(k_sums, rounded, streamed(stage, 0));
      }
      publish(statistics[stage ^ 1], next);
    }

    store(backward, tile, key, sums, is_second);
    if constexpr (!kPaired) store(backward, tile, key, k_sums, true);
  }

  // Starts a step's copies, of zeros after the last step, and returns what is known of the thread's
  // query.
  static __device__ __forceinline__ RowStatistics fetch(const BackwardCall& backward,
                                                        const Sequence& sequence,
                                                        const KeyWalk<KeyGradients>& walk,
                                                        int stage) {
    const AttentionCall& call = backward.forward;
    of_queries<T>(call.q, sequence, walk.head(), call.size.depth)
        .template copy<kStep>(streamed(stage, 0), walk.row(), walk.has_step());
    of_queries<T>(backward.grad, sequence, walk.head(), call.size.value_depth)
        .template copy<kStep>(streamed(stage, 1), walk.row(), walk.has_step());
    const int row = walk.row() + threadIdx.x;
    const int64_t index = sequence.statistic(call.size, walk.head(), row);
    const bool exists = walk.has_step() & (threadIdx.x < kStep) & (row < sequence.queries);
    // The logarithm stays as it is until `publish`, or the warp would wait for it here.
    return {load_if(exists, call.lse + index, -INFINITY),
            load_if(exists, backward.deltas + index, 0.0f),
            kGeneral ? load_if(exists && call.peaks, call.peaks + index, 0.0f) : 0.0f};
  }

  static __device__ __forceinline__ void publish(Statistics& statistics, RowStatistics own) {
    if (threadIdx.x >= kStep) return;
    statistics.offsets[threadIdx.x] = RowStatistics::offset_of(own.offset);
    statistics.deltas[threadIdx.x] = own.delta;
    if constexpr (kGeneral) statistics.peaks[threadIdx.x] = own.peak;
  }

  // `factors` are the weights as `Slopes::slope` takes them.
  static __device__ __forceinline__ void weigh(const Arguments<BackwardCall>& arguments,
                                               const Statistics& statistics, int batch,
                                               ScorePlace place, Scores& scores, Rounded& weights,
                                               Rounded& factors) {
    const Scoring& scoring = arguments.call.forward.scoring;
    const float gain = (kGeneral ? 1.0f : scoring.scale) * kLog2E;
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      uint32_t *own = weights[band].pairs(), *own_factors = factors[band].pairs();
      if (kGeneral && scoring.mask.is_additive()) subtract_peaks(scores[band], statistics.peaks);
      if (kGeneral && scoring.softcap != 0.0f) {
        weigh_pairs<T, true>(scores[band], scoring, gain, statistics.offsets, own, own_factors);
      } else {
        weigh_pairs<T, false>(scores[band], scoring, gain, statistics.offsets, own, own_factors);
      }
      if (Shape::drops(arguments.dropout)) {
        draw_pairs<true, kCount / 2>(
            arguments.dropout, batch, place_of_band<true>(place, band),
            [&](int i, uint32_t kept) { drop_pair(own[i], own_factors[i], kept); });
      }
    }
  }

  static __device__ __forceinline__ void find_slopes(const Scoring& scoring,
                                                     const Statistics& statistics, Rounded& factors,
                                                     const Scores& grads, Rounded& rounded) {
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      slope_pairs<T, Shape::kMayDrop>(grads[band], scoring, statistics.deltas,
                                      factors[band].pairs(), rounded[band].pairs());
    }
  }

  static __device__ __forceinline__ uint4& handed(int square) {
    return block_memory<Shared>()->handed[square][threadIdx.x % (kTeams * kWarpSize)];
  }

  static __device__ __forceinline__ void hand_over(const Rounded& factors) {
#pragma unroll
    for (int i = 0; i < kBands * kCount / 8; ++i) {
      const uint32_t* words = factors[i % kBands].squares[i / kBands].words;
      handed(i) = {words[0], words[1], words[2], words[3]};
    }
    asm volatile("bar.arrive 1, %0;" ::"n"(kThreads) : "memory");
  }

  static __device__ __forceinline__ void take(Rounded& factors) {
    asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
#pragma unroll
    for (int i = 0; i < kBands * kCount / 8; ++i) {
      const uint4 four = handed(i);
      factors[i % kBands].squares[i / kBands] = {four.x, four.y, four.z, four.w};
    }
  }

  static __device__ __forceinline__ void store(const BackwardCall& backward, const Tile& tile,
                                               int key, const typename Shape::Sums& sums,
                                               bool is_of_keys) {
    const AttentionCall& call = backward.forward;
    const float factor = is_of_keys ? call.scoring.scale : call.scoring.dropout.rescale;
    const Heads tensor = is_of_keys ? backward.k_grad : backward.v_grad;
    const auto target = of_keys<T>(tensor, tile.sequence, tile.lane,
                                   is_of_keys ? call.size.depth : call.size.value_depth);
#pragma unroll
    for (int band = 0; band < kBands; ++band)
      target.store(sums[band], {factor, factor}, key + 16 * band);
  }
};

}  // namespace hpc::attention::portable
