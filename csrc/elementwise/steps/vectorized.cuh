// Step 2: a thread for each 16 bytes.
//
// One instruction now moves eight 16-bit elements, so an eighth of the blocks keep eight times the
// bytes on the way, which covers memory's latency. The price: the tensors must start on a
// 16-byte boundary, and the few elements past the last whole pack need a path of their own.
#pragma once

#include "elementwise/steps/flat.cuh"

namespace hpc::elementwise {

template <class Functor, class Out, class... In>
__global__ void map_vectorized(Functor functor, int64_t count, FlatOutputs<Out> outputs,
                               const In*... inputs) {
  constexpr int kSize = kPackSize<Out>;
  await_prior_kernels();
  const int64_t thread = thread_in_grid(), packs = count / kSize;
  if (thread < packs) {
    map_at<kSize>(thread * kSize, functor, outputs, inputs...);
  } else if (const int64_t index = packs * kSize + thread - packs; index < count) {
    map_at<1>(index, functor, outputs, inputs...);
  }
}

}  // namespace hpc::elementwise
