// The persistent kernel around a `KeyShape`, and the shapes that backward is compiled in.
#pragma once

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include "attention/backward/sm90/key_gradients.cuh"
#include "attention/backward/sm90/key_producer.cuh"
#include "attention/backward/sm90/query_gradient.cuh"
#include "attention/backward/sm90/query_sums.cuh"

namespace hpc::attention::sm90 {

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    key_kernel(const __grid_constant__ KeyArguments arguments) {
  auto& shared = block_memory<typename Shape::Shared>();
  const int warp = uniform(threadIdx.x / kWarpSize), producer = warp - Shape::kConsumerWarps;
  KeyRings rings{{shared.barriers[0], Shape::kKeyStages, 1},
                 {shared.barriers[1], Shape::kStages, 1},
                 {shared.barriers[2], Shape::kHandedStages, 1},
                 {shared.barriers[3], Shape::kMaskStages, 1}};
  if (Shape::kGeneral) rings.mask.prepare(warp - 6, 1, Shape::kSharesKeys ? 4 : 8);
  rings.held.prepare(warp, 1, Shape::kConsumerWarps);
  rings.streamed.prepare(warp - 2, 2, 8);
  rings.handed.initialize(warp - 4, Shape::kSumsQueries ? 8 : 4, 4);
  await_prior_kernels();

  if (producer >= 0) {
    cutlass::arch::warpgroup_reg_dealloc<Shape::kProducerRegisters>();
    KeyProducer<Shape> loads{arguments, shared};
    if (producer == 0 && leads_warp()) loads.load_held(rings.held);
    if (producer == 1) loads.load_streamed(rings.streamed);
    if (producer == 2) loads.load_statistics(rings.streamed);
    if (Shape::kGeneral && producer == 3) loads.load_mask(rings.mask);
  } else if (Shape::kSumsQueries && warp >= 8) {
    if constexpr (Shape::kSumsQueries) {
      cutlass::arch::warpgroup_reg_dealloc<Shape::kSummerRegisters>();
      QuerySummer<Shape>{arguments, shared, rings, warp - 8}.run();
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<Shape::kConsumerRegisters>();
    if constexpr (!Shape::kSharesKeys) {
      KeyGroup<Shape, true, true>{arguments, shared, rings, warp}.run(warp / 4);
    } else if (warp < 4) {
      KeyGroup<Shape, true, false>{arguments, shared, rings, warp}.run(0);
    } else {
      KeyGroup<Shape, false, true>{arguments, shared, rings, warp - 4}.run(1);
    }
  }
}

template <class Shape>
void launch_keys(const Context& context, const BackwardParams& params) {
  static_assert(sizeof(typename Shape::Shared) <= 227 * 1024);
  const auto& [call, pieces, sums, tiling, queries] = params;
  const AttentionCall& forward = call.forward;
  const AttentionSize& size = forward.size;
  const int64_t head_sums = int64_t{size.queries} * sums.width;
  const Heads planes{sums.data, forward.offsets.queries ? 0 : size.heads * head_sums, head_sums,
                     sums.width};
  const int lanes = size.kv_heads * tiling.head_parts * tiling.row_parts;
  const KeyArguments arguments{
      {HeadsMap::of_queries(forward, forward.q, size.depth, Shape::kRows),
       HeadsMap::of_queries(forward, call.grad, size.value_depth, Shape::kRows)},
      {HeadsMap::of_keys(forward, forward.k, size.depth, Shape::kKeys),
       HeadsMap::of_keys(forward, forward.v, size.value_depth, Shape::kKeys)},
      sums.data ? HeadsMap::of_queries(forward, planes, sums.width, 16, sizeof(float)) : HeadsMap(),
      {forward, Shape::kRows},
      call,
      {context, forward, {Shape::kKeys, true}, lanes, tiling.dealing, pieces},
      Dropout(forward),
      tiling.head_parts,
      tiling.row_parts};
  launch<key_kernel<Shape>>(
      context, {tiling.dealing.hands, Shape::kThreads, sizeof(typename Shape::Shared)}, arguments);
}

template <class T, int kDepth>
void backward_at(const Context& context, const BackwardParams& params) {
  const BackwardCall& call = params.call;
  const AttentionCall& forward = call.forward;
  dispatch_value<false, true>(params.keys.general, [&]<bool kGeneral>() {
    if (params.sums.data) {
      require(kDepth <= 128 && forward.scoring.softcap == 0.0f && !call.mask_grad.data,
              "a configuration that was compiled");
      if constexpr (kDepth <= 128)
        launch_keys<KeyShape<T, kDepth, kGeneral, true>>(context, params);
      return;
    }
    constexpr int kKeys = kDepth == 256 ? (kGeneral ? 32 : 48) : kGeneral ? 64 : 128;
    using Shape = QueryGradientShape<T, kDepth, kKeys, kGeneral>;
    const typename Shape::Extra extra{
        HeadsMap::of_queries(forward, forward.out, forward.size.value_depth, Shape::kRows),
        call.q_grad, call.mask_grad, call.lse_grad, call.deltas};
    require(
        launch_queries<Shape>(context, forward, params.queries, params.pieces, extra, call.grad),
        "a configuration that was compiled");
    launch_keys<KeyShape<T, kDepth, kGeneral, false>>(context, params);
  });
}

}  // namespace hpc::attention::sm90
