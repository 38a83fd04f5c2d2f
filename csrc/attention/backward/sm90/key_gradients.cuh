// A warpgroup's 64 keys. It holds the scores transposed, a key to a row, so that weights and slopes
// feed the products for the gradients of v and k straight from registers.
#pragma once

#include "attention/backward/sm90/key_block.cuh"
#include "attention/rows.cuh"
#include "attention/weights.cuh"

namespace hpc::attention::sm90 {

template <class Shape, bool kOfValues, bool kOfKeys>
struct KeyGroup {
  using T = typename Shape::T;
  static constexpr int kDepth = Shape::kDepth, kRows = Shape::kRows, kCount = kRows / 2;
  static constexpr bool kGeneral = Shape::kGeneral;
  // Whether a step's last product runs on into the next step, which keeps its stage for longer.
  static constexpr bool kRunsOn = Shape::kStages > 2;
  using Scores = float[kCount];
  using Rounded = HeldOperand<kRows>;

  const KeyArguments& arguments;
  typename Shape::Shared& shared;
  KeyRings& rings;
  const int warp;  // Among those that have different keys.
  const AttentionCall& call = arguments.call.forward;
  unsigned step_index = 0;

  __device__ __forceinline__ const KeyTile& tile() const { return shared.tile(rings.held); }
  __device__ __forceinline__ const KeyStep& step() const {
    return shared.steps[step_index % Shape::kStepSlots];
  }

  __device__ __forceinline__ void run(int group) {
    const Turns<2> turns(group);
    for (;;) {
      rings.held.await_full();
      if (uniform(tile().sequence.keys) == 0) return;
      float v_sums[kOfValues ? kDepth / 2 : 1] = {}, k_sums[kOfKeys ? kDepth / 2 : 1] = {};
      bool is_first = true;
#pragma unroll 1
      for (;; ++step_index, is_first = !kRunsOn) {
        rings.streamed.await_full();
        if (uniform(step().head) < 0) break;
        take_step(turns, is_first, v_sums, k_sums);
        rings.streamed.advance();
        if constexpr (!kRunsOn) {
          cute::warpgroup_wait<0>();
          rings.streamed.release_previous();
        }
      }
      ++step_index;
      cute::warpgroup_wait<0>();
      if constexpr (kOfValues) pin(v_sums);
      if constexpr (kOfKeys) pin(k_sums);
      rings.streamed.release_previous(!is_first);
      if constexpr (Shape::kSumsQueries) {
        rings.handed.await_empty();
        hand_over();
      }
      release(rings.streamed);
      const KeyTile finished = tile();
      __syncwarp();
      release(rings.held);
      const AttentionSize& size = call.size;
      if constexpr (kOfValues)
        store(finished, v_sums, call.scoring.dropout.rescale, arguments.call.v_grad,
              size.value_depth);
      if constexpr (kOfKeys)
        store(finished, k_sums, call.scoring.scale, arguments.call.k_grad, size.depth);
    }
  }

  // Unless there is room for both in fp32, the weights are rounded before their gradients are made.
  template <class ValueSums, class KeySums>
  __device__ __forceinline__ void take_step(const Turns<2>& turns, bool is_first, ValueSums& v_sums,
                                            KeySums& k_sums) {
    Scores products, grads;
    Rounded weights, factors;
    turns.await();
    if constexpr (kOfValues) start_by_held(0, products);
    if constexpr (Shape::kEarlyGrads || !kOfValues) start_by_held(1, grads);
    turns.pass();
    uint32_t kept[kCount / 2];
    if (kOfValues && drops())
      draw_kept<true>(kept, arguments.dropout, tile().sequence.batch, place());
    cute::warpgroup_wait<Shape::kEarlyGrads>();
    rings.streamed.release_previous(!is_first);
    if constexpr (kOfValues) {
      pin(products);
      make_scores(products);
      weigh(products, kept, weights, factors);
      if constexpr (!kOfKeys) hand_factors(factors);
      pin(weights.words);
      if constexpr (kOfKeys && !Shape::kEarlyGrads && !Shape::kLateGrads) start_by_held(1, grads);
      start_product<T, kRows>(v_sums, weights, streamed<true>(1), true);
      if constexpr (Shape::kLateGrads) {
        cute::warpgroup_wait<0>();
        pin(weights.words);
        start_by_held(1, grads);
      }
    }
    if constexpr (kOfKeys) {
      if constexpr (kOfValues) {
        cute::warpgroup_wait<Shape::kEarlyGrads>();
      } else {
        take_factors(factors);
      }
      pin(grads);
      Rounded slopes;
      const float* deltas = shared.deltas[rings.streamed.stage()];
      drops() ? slope_pairs<T, true>(grads, call.scoring, deltas, factors.words, slopes.words)
              : slope_pairs<T, false>(grads, call.scoring, deltas, factors.words, slopes.words);
      if constexpr (Shape::kSumsQueries) hand_slopes(slopes);
      pin(slopes.words);
      start_product<T, kRows>(k_sums, slopes, streamed<true>(0), true);
    }
  }

  // Keeping the held factor in registers would be faster at a depth of 64, but ptxas 13.0 then
  // overwrites it within the loop.
  __device__ __forceinline__ void start_by_held(int tensor, Scores& products) const {
    start_product<T, kDepth>(products, held(tensor), streamed<false>(tensor), false);
  }

  __device__ __forceinline__ bool drops() const { return kGeneral && arguments.dropout.is_on(); }

  __device__ __forceinline__ Operand<Shape::kKeys, false> held(int tensor) const {
    return Operand<Shape::kKeys, false>::at(shared.held[0][tensor])
        .moved(64 * kBoxBytes, warp / 4)
        .moved(2 * Shape::kKeyBytes, Shape::kKeyStages > 1 ? rings.held.stage() : 0);
  }

  template <bool kSumsRows>
  __device__ __forceinline__ Operand<kRows, kSumsRows> streamed(int tensor) const {
    return Operand<kRows, kSumsRows>::at(shared.streamed(0, tensor))
        .moved(2 * Shape::kRowBytes, rings.streamed.stage());
  }

  __device__ __forceinline__ ScorePlace place() const {
    return {step().head, step().row, tile().first + 16 * warp};
  }

  __device__ __forceinline__ void make_scores(Scores& products) const {
    if constexpr (kGeneral) {
      const bool is_masked = uniform(step().is_masked);
      scale_before_mask<T>(products, call.scoring, is_masked);
      if (is_masked) {
        take_transposed_mask<T, Shape::kMaskBytes, Shape::kKeys>(
            products, call.scoring, arguments.mask, rings.mask, shared.mask(), 16 * warp);
      }
      if (call.scoring.mask.is_additive())
        subtract_peaks(products, shared.peaks[rings.streamed.stage()]);
    }
    if (uniform(step().crosses_band))
      hide_outside_band<true>(products, call.scoring.band, tile().sequence, place());
  }

  // `factors` are the weights as `Slopes::slope` takes them, times the cap's derivative.
  __device__ __forceinline__ void weigh(const Scores& scores, const uint32_t (&kept)[kCount / 2],
                                        Rounded& weights, Rounded& factors) const {
    const Scoring& scoring = call.scoring;
    const float gain = (!kGeneral || scoring.scales_late() ? scoring.scale : 1.0f) * kLog2E;
    const float* offsets = shared.offsets[rings.streamed.stage()];
    if (Shape::kCaps && scoring.softcap != 0.0f)
      return weigh_pairs<T, true>(scores, scoring, gain, offsets, weights.words, factors.words);
    weigh_pairs<T, false>(scores, scoring, gain, offsets, weights.words, factors.words);
    if (drops()) {
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) drop_pair(weights.words[i], factors.words[i], kept[i]);
    }
  }

  __device__ __forceinline__ void hand_over() {
    __syncwarp();
    if (leads_warp()) cutlass::arch::ClusterBarrier::arrive(rings.handed.full_barrier());
    rings.handed.advance();
  }

  __device__ __forceinline__ void hand_slopes(const HeldOperand<kRows>& slopes) {
    rings.handed.await_empty();
    slopes.template store<Shape::kKeys>(shared.handed(rings.handed.stage()), 16 * warp);
    cutlass::arch::fence_view_async_shared();
    hand_over();
  }

  __device__ __forceinline__ uint4& handed_words(int first) const {
    return reinterpret_cast<uint4*>(
        shared.handed(rings.handed.stage()))[32 * first + threadIdx.x % 128];
  }

  __device__ __forceinline__ void hand_factors(const Rounded& factors) {
    const uint32_t* words = factors.words;
    rings.handed.await_empty();
#pragma unroll
    for (int i = 0; i < kCount / 2; i += 4)
      handed_words(i) = {words[i], words[i + 1], words[i + 2], words[i + 3]};
    hand_over();
  }

  __device__ __forceinline__ void take_factors(Rounded& factors) {
    uint32_t* words = factors.words;
    rings.handed.await_full();
#pragma unroll
    for (int i = 0; i < kCount / 2; i += 4) {
      const uint4 four = handed_words(i);
      words[i] = four.x, words[i + 1] = four.y, words[i + 2] = four.z, words[i + 3] = four.w;
    }
    __syncwarp();
    release(rings.handed);
  }

  __device__ __forceinline__ void store(const KeyTile& finished, const float (&sums)[kDepth / 2],
                                        float factor, const Heads& target, int depth) const {
    const auto [sequence, lane, first] = finished;
    const int key = first + 16 * warp + lane_row();
    store_rows<T>(sums, {factor, factor}, target,
                  target.offset(sequence.batch, lane, sequence.key_start + key),
                  sequence.keys - key, depth);
  }
};

}  // namespace hpc::attention::sm90
