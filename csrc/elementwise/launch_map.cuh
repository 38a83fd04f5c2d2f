// Launches a functor by the plan's algorithm.
#pragma once

#include "device/map.cuh"
#include "elementwise/steps/grid_stride.cuh"
#include "elementwise/steps/naive.cuh"
#include "elementwise/steps/vectorized.cuh"

namespace hpc::elementwise {

template <class Out, class... In, class Functor, size_t... kInput>
void launch_step(const Context& context, const MapCall& call, const Functor& functor,
                 std::index_sequence<kInput...>) {
  const MapPlan& plan = *call.plan;
  const FlatOutputs<Out> outputs{static_cast<Out*>(call.outputs[0]),
                                 static_cast<Out*>(call.outputs[1])};
  const int64_t pieces = plan.count / kPackSize<Out> + plan.count % kPackSize<Out>;
  LaunchShape shape{ceil_div(pieces, plan.threads), plan.threads};
  if (plan.algorithm == MapAlgorithm::kVectorized) {
    launch<map_vectorized<Functor, Out, In...>>(context, shape, functor, plan.count, outputs,
                                                static_cast<const In*>(call.inputs[kInput])...);
  } else if (plan.algorithm == MapAlgorithm::kGridStride) {
    shape.blocks = std::min<int64_t>(shape.blocks, plan.resident_blocks);
    launch<map_grid_stride<Functor, Out, In...>>(context, shape, functor, plan.count, outputs,
                                                 static_cast<const In*>(call.inputs[kInput])...);
  } else {
    shape.blocks = ceil_div(plan.count, plan.threads);
    launch<map_naive<Functor, Out, In...>>(context, shape, functor, plan.count, outputs,
                                           static_cast<const In*>(call.inputs[kInput])...);
  }
}

template <class Out, class... In, class Functor>
void launch_map(const Context& context, const MapCall& call, const Functor& functor) {
  if (call.plan->algorithm == MapAlgorithm::kStrided) {
    launch_strided<Out, In...>(context, call, functor);
  } else {
    launch_step<Out, In...>(context, call, functor, std::index_sequence_for<In...>());
  }
}

}  // namespace hpc::elementwise
