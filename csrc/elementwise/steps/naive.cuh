// Step 1: a thread for each element.
//
// Neighbouring threads touch neighbouring addresses, so no fetched byte is wasted. Yet memory stays
// mostly idle. Hopper starts a block every 1.2 ns at best, and one of these moves only a kilobyte.
// Larger blocks would not cure it: bandwidth times latency is tens of kilobytes a multiprocessor,
// and 2048 threads that wait for two bytes each have only four kilobytes on the way.
#pragma once

#include "elementwise/steps/flat.cuh"

namespace hpc::elementwise {

template <class Functor, class Out, class... In>
__global__ void map_naive(Functor functor, int64_t count, FlatOutputs<Out> outputs,
                          const In*... inputs) {
  await_prior_kernels();
  const int64_t index = thread_in_grid();
  if (index < count) map_at<1>(index, functor, outputs, inputs...);
}

}  // namespace hpc::elementwise
