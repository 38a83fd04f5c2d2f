// Launches the passes of one type and depth.
#pragma once

#include "attention/portable/shapes.cuh"
#include "attention/row_passes.h"

namespace hpc::attention::portable {

// Launches the one among the passes that has the tiling's shape.
template <class... Passes, class Call>
void launch_one_of(Choice<Passes...>, const Context& context, const Call& call,
                   const AttentionCall& forward, const Tiling& tiling, PieceEntry* pieces,
                   Parts parts = {}) {
  const auto offer = [&]<class Pass>(Pass) {
    constexpr int kBytes = sizeof(typename Pass::Shared);
    static_assert(kBytes <= 99 * 1024);
    if (tiling.kind != Pass::kKind || tiling.held != Pass::kHeld || tiling.step != Pass::kStep) {
      return false;
    }
    const AttentionSize& size = forward.size;
    const int lanes =
        Pass::kHoldsKeys ? size.kv_heads * parts.of_heads * parts.of_rows : size.heads;
    const Schedule schedule(context, forward, {Pass::kHeld, Pass::kHoldsKeys}, lanes,
                            tiling.dealing, pieces);
    launch<attention_kernel<Pass, Call>>(context, {tiling.dealing.hands, kThreads, kBytes},
                                         Arguments<Call>{call, schedule, Dropout(forward), parts});
    return true;
  };
  require((offer(Passes()) || ...), "a configuration that was compiled");
}

template <class T, int kDepth>
void Kernels<T, kDepth>::forward(const Context& context, const ForwardParams& params) {
  const auto& [call, pieces, tiling] = params;
  launch_one_of(Shapes<T, kDepth>::forward(), context, call, call, tiling, pieces);
}

template <class T, int kDepth>
void Kernels<T, kDepth>::backward(const Context& context, const BackwardParams& params) {
  const auto& [call, pieces, queries, keys, parts] = params;
  if (!finds_deltas(kDepth)) open_rows(context, call, {});
  launch_one_of(Shapes<T, kDepth>::query_gradient(), context, call, call.forward, queries, pieces);
  launch_one_of(Shapes<T, kDepth>::key_gradients(), context, call, call.forward, keys, pieces,
                parts);
}

}  // namespace hpc::attention::portable
