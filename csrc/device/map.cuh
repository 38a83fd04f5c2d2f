// The elementwise kernel: a functor applied to 16-byte packs of tensors with any strides.
//
// A functor has `template <int kSize> Packs<Out, kSize, kOutputs> apply(index, inputs...)`, where
// each input is a Pack and `index` is the flat index of the packs' first element.
#pragma once

#include <algorithm>
#include <utility>

#include "core/launch.cuh"
#include "core/rows.h"
#include "core/walk.h"
#include "device/span.cuh"

namespace hpc {

constexpr int kMaxMapThreads = 128;

template <int kInputs>
struct MapOperands {
  int64_t count;
  void* outputs[2];
  const void* inputs[kMaxMapInputs];
  Walk walks[1 + kInputs];
};

template <int kPacks, class Out, class... In>
constexpr int kStagingBytes =
    Span<kPackSize<Out>, kPacks>::kLength * std::max({sizeof(Out), sizeof(In)...});

template <class Out, int kSize, int kPacks, class Functor, class... Loaded>
__device__ __forceinline__ void map_span(const Span<kSize, kPacks>& span, const Functor& functor,
                                         void* const (&outputs)[2], const Walk& walk,
                                         const Loaded&... inputs) {
  using Result = decltype(functor.template apply<kSize>(0, inputs.packs[0]...));
  constexpr int kOutputs = sizeof(Result) / sizeof(Pack<Out>);
  Packs<Out, kSize, kPacks> results[kOutputs];
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    const Result result = functor.template apply<kSize>(span.index(i), inputs.packs[i]...);
#pragma unroll
    for (int j = 0; j < kOutputs; ++j) results[j].packs[i] = result.packs[j];
  }
#pragma unroll
  for (int j = 0; j < kOutputs; ++j) span.write(outputs[j], walk, results[j]);
}

// A warp has read all of its span before it writes any, so an output may be an input too.
template <int kPacks, class Functor, class Out, class... In>
__global__ void __launch_bounds__(kMaxMapThreads, kLeastBlocks)
    map_strided(const Functor functor,
                const __grid_constant__ MapOperands<sizeof...(In)> operands) {
  using WarpSpan = Span<kPackSize<Out>, kPacks>;
  extern __shared__ uint4 staging[];
  const unsigned warp = threadIdx.x / kWarpSize;
  const int64_t first = (int64_t{blockIdx.x} * (blockDim.x / kWarpSize) + warp) * WarpSpan::kLength;
  const WarpSpan span(first, operands.count,
                      staging + warp * (kStagingBytes<kPacks, Out, In...> / sizeof(uint4)));
  await_prior_kernels();
  if (first >= operands.count) return;
  [&]<size_t... kInput>(std::index_sequence<kInput...>) {
    map_span<Out>(span, functor, operands.outputs, operands.walks[0],
                  span.template read<In>(operands.inputs[kInput], operands.walks[1 + kInput])...);
  }(std::index_sequence_for<In...>());
}

template <class Out, class... In, class Functor>
void launch_strided(const Context& context, const MapCall& call, const Functor& functor) {
  const MapPlan& plan = *call.plan;
  MapOperands<sizeof...(In)> operands{plan.count};
  std::copy_n(call.outputs, 2, operands.outputs);
  std::copy_n(call.inputs, kMaxMapInputs, operands.inputs);
  std::copy_n(plan.walks, 1 + sizeof...(In), operands.walks);
  dispatch_value<2, 4>(plan.packs, [&]<int kPacks>() {
    const LaunchShape shape{ceil_div(plan.count, plan.threads * kPacks * kPackSize<Out>),
                            plan.threads,
                            plan.threads / kWarpSize * kStagingBytes<kPacks, Out, In...>};
    launch<map_strided<kPacks, Functor, Out, In...>>(context, shape, functor, operands);
  });
}

}  // namespace hpc
