// The persistent, warp-specialised kernel around a `QueryShape`.
#pragma once

#include "attention/sm90/query_producer.cuh"
#include "attention/sm90/query_tiling.h"
#include "core/launch.cuh"

namespace hpc::attention::sm90 {

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    query_kernel(const __grid_constant__ QueryArguments<Shape> arguments) {
  constexpr bool kLoadsBoxes = Shape::kStagesMask || Shape::kOpensTiles;
  auto& shared = block_memory<typename Shape::Shared>();
  const int warp = uniform(threadIdx.x / kWarpSize), producer = warp - Shape::kConsumerWarps;
  if (producer == 0) cute::prefetch_tma_descriptor(arguments.held[0].map());
  if (producer == 1) cute::prefetch_tma_descriptor(arguments.k.map());
  if (producer == 2) cute::prefetch_tma_descriptor(arguments.v.map());
  const int rank = cute::block_rank_in_cluster();
  QueryRings rings{{shared.barriers[0], Shape::kQueryStages, 1, rank},
                   {shared.barriers[1], Shape::kStages, arguments.cluster},
                   {shared.barriers[2], Shape::kStages, arguments.cluster},
                   {shared.barriers[3], Shape::kBoxes, 1, rank}};
  if (kLoadsBoxes) rings.boxes.prepare(warp - 6, 1, Shape::kConsumerWarps);
  rings.held.prepare(warp, 1, Shape::kConsumerWarps);
  rings.keys.prepare(warp - 2, 1, Shape::kConsumerWarps);
  rings.values.initialize(warp - 4, 1, Shape::kConsumerWarps);
  await_prior_kernels();

  if (producer >= 0) {
    cutlass::arch::warpgroup_reg_dealloc<Shape::kProducerRegisters>();
    const QueryProducer<Shape> loads{arguments, shared};
    if (producer == 0 && leads_warp()) loads.load_held(rings.held);
    if (producer == 1) loads.load_keys(arguments.k, shared.keys[0], rings.keys);
    if (producer == 2) loads.load_keys(arguments.v, shared.values, rings.values);
    if (kLoadsBoxes && producer == 3) loads.load_boxes(rings.boxes);
  } else {
    cutlass::arch::warpgroup_reg_alloc<Shape::kConsumerRegisters>();
    Shape::consume(QueryCursor<Shape>(arguments, shared, rings, warp));
  }
}

// Returns whether the tiling asks for this shape. `more` is held beside the queries.
template <class Shape, class... More>
bool launch_queries(const Context& context, const AttentionCall& call, const QueryTiling& tiling,
                    PieceEntry* pieces, const typename Shape::Extra& extra, const More&... more) {
  static_assert(sizeof(typename Shape::Shared) <= 227 * 1024);
  const auto [depth, rows, keys, general, cluster, dealing] = tiling;
  if (rows != Shape::kRows || keys != Shape::kKeys || general != Shape::kGeneral) return false;
  const AttentionSize& size = call.size;
  const QueryArguments<Shape> arguments{
      {HeadsMap::of_queries(call, call.q, size.depth, rows),
       HeadsMap::of_queries(call, more, size.value_depth, rows)...},
      HeadsMap::of_keys(call, call.k, size.depth, keys / cluster),
      HeadsMap::of_keys(call, call.v, size.value_depth, keys / cluster),
      Shape::kStagesMask ? MaskSource(call, rows) : MaskSource(),
      call,
      {context, call, {rows, false}, size.heads / cluster, dealing, pieces},
      Dropout(call),
      cluster,
      extra};
  launch<query_kernel<Shape>>(
      context, {dealing.hands * cluster, Shape::kThreads, sizeof(typename Shape::Shared), cluster},
      arguments);
  return true;
}

}  // namespace hpc::attention::sm90
