// What the teaching steps share: their tensors are dense, aligned and laid out alike.
#pragma once

#include "core/launch.cuh"
#include "device/span.cuh"

namespace hpc::elementwise {

template <class T>
struct FlatOutputs {
  T* data[2];
};

// Loads kSize elements of each input in one access, applies the functor and stores the results.
template <int kSize, class Functor, class Out, class... In>
__device__ __forceinline__ void map_at(int64_t index, const Functor& functor,
                                       const FlatOutputs<Out>& outputs, const In*... inputs) {
  const auto result =
      functor.template apply<kSize>(index, Pack<In, kSize>::load(inputs + index)...);
#pragma unroll
  for (int i = 0; i < sizeof(result) / sizeof(result.packs[0]); ++i) {
    result.packs[i].store(outputs.data[i] + index);
  }
}

__device__ __forceinline__ int64_t thread_in_grid() {
  return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

}  // namespace hpc::elementwise
