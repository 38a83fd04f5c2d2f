// Step 3: only the blocks that the card holds at once, each looping over the tensor.
//
// The grid no longer depends on the tensor's size, and a thread pays for its start and its set-up
// once. That matters where the set-up is dear, as in a reduction. It adds no bytes in flight, so
// for a map it is no faster than step 2, where the hardware's scheduler does the looping.
#pragma once

#include "elementwise/steps/flat.cuh"

namespace hpc::elementwise {

template <class Functor, class Out, class... In>
__global__ void map_grid_stride(Functor functor, int64_t count, FlatOutputs<Out> outputs,
                                const In*... inputs) {
  constexpr int kSize = kPackSize<Out>;
  await_prior_kernels();
  const int64_t packs = count / kSize, threads = int64_t{gridDim.x} * blockDim.x;
#pragma unroll 1
  for (int64_t pack = thread_in_grid(); pack < packs; pack += threads) {
    map_at<kSize>(pack * kSize, functor, outputs, inputs...);
  }
  const int64_t index = packs * kSize + thread_in_grid();
  if (index < count) map_at<1>(index, functor, outputs, inputs...);
}

}  // namespace hpc::elementwise
