// The persistent, warp-specialised forward kernel, and the shapes that it is compiled in.
#pragma once

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include <cutlass/arch/reg_reconfig.h>

#include "attention/forward/sm90/consumer.cuh"
#include "attention/forward/sm90/forward.h"
#include "attention/forward/sm90/producer.cuh"
#include "core/launch.cuh"

namespace hpc::attention::sm90 {

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    forward_kernel(const __grid_constant__ ForwardArguments arguments) {
  extern __shared__ __align__(1024) char forward_shared[];
  // A shuffled value is known to be the same in the whole warp, and is kept rather than redone.
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / kWarpSize, 0);
  const uint32_t base = __shfl_sync(kFullWarp, cute::cast_smem_ptr_to_uint(forward_shared), 0);
  auto& shared = *static_cast<typename Shape::Shared*>(__cvta_shared_to_generic(base));
  const int producer = warp - Shape::kConsumerWarps;
  const HeadsMap& source = producer == 0 ? arguments.q : producer == 1 ? arguments.k : arguments.v;
  if (producer >= 0) cute::prefetch_tma_descriptor(source.map());
  Pipelines rings{{shared.barriers[0], Shape::kQueryStages, 1, int(cute::block_rank_in_cluster())},
                  {shared.barriers[1], Shape::kStages, arguments.cluster},
                  {shared.barriers[2], Shape::kStages, arguments.cluster}};
  rings.queries.prepare(warp, 1, Shape::kConsumerWarps);
  rings.keys.prepare(warp - 2, 1, Shape::kConsumerWarps);
  rings.values.initialize(warp - 4, 1, Shape::kConsumerWarps);
  await_prior_kernels();

  if (producer >= 0) {
    cutlass::arch::warpgroup_reg_dealloc<Shape::kProducerRegisters>();
    const Producer<Shape> loads{arguments, shared};
    if (producer == 0 && loads.leads()) loads.load_queries(rings.queries);
    if (producer == 1) loads.load_keys(arguments.k, shared.keys[0], rings.keys);
    if (producer == 2) loads.load_keys(arguments.v, shared.values[0], rings.values);
  } else {
    cutlass::arch::warpgroup_reg_alloc<Shape::kConsumerRegisters>();
    consume<Shape>(arguments, shared, rings, warp);
  }
}

// Returns whether the plan asks for this shape.
template <class Shape, int kVariant = 0>
bool launch_forward(const Context& context, const ForwardParams& params) {
  const auto& [call, pieces, depth, rows, keys, general, cluster, dealing, variant] = params;
  if (rows != Shape::kRows || keys != Shape::kKeys || general != Shape::kGeneral) return false;
  if (variant != kVariant) return false;
  const AttentionSize& size = call.size;
  const bool packed = call.offsets.queries;
  const ForwardArguments arguments{
      {call.q, 2, size.batch, size.heads, size.queries, size.depth, packed, rows},
      {call.k, 2, size.batch, size.kv_heads, size.keys, size.depth, packed, keys / cluster},
      {call.v, 2, size.batch, size.kv_heads, size.keys, size.value_depth, packed, keys / cluster},
      call,
      {context, call, {rows, false}, size.heads / cluster, dealing, pieces},
      Dropout(call),
      cluster};
  launch<forward_kernel<Shape>>(
      context, {dealing.hands * cluster, Shape::kThreads, sizeof(typename Shape::Shared), cluster},
      arguments);
  return true;
}

template <class T, int kDepth>
void forward_at(const Context& context, const ForwardParams& params) {
  const auto offer = [&]<int kRows, int kKeys, bool kGeneral, bool kHolds, int kVariant = 0,
                         int kPolynomial = 0>() {
    using Shape = ForwardShape<T, kDepth, kRows, kKeys, kGeneral, kHolds, kPolynomial>;
    return launch_forward<Shape, kVariant>(context, params);
  };
#define OFFER(...) offer.template operator()<__VA_ARGS__>()
  bool found;
  if constexpr (std::is_same_v<T, fp16>) {
    found = OFFER(128, kDepth == 256 ? 64 : 128, false, false);
  } else if constexpr (kDepth == 64) {
    found = OFFER(128, 128, true, false) || OFFER(192, 128, false, false) ||
            OFFER(192, 128, false, false, 1, 4) || OFFER(128, 128, false, true) ||
            OFFER(128, 128, false, true, 1, 4) || OFFER(128, 208, false, true);
  } else if constexpr (kDepth == 96) {
    found = OFFER(128, 128, true, false) || OFFER(128, 128, false, true);
  } else if constexpr (kDepth == 128) {
    found = OFFER(128, 128, true, false) || OFFER(128, 128, false, true) ||
            OFFER(128, 128, false, false, 1) || OFFER(128, 176, false, false);
  } else {
    found = OFFER(128, 64, true, false) || OFFER(128, 80, false, false);
  }
  require(found, "a configuration that was compiled");
}

}  // namespace hpc::attention::sm90
