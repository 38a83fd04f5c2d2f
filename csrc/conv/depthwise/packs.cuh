// The last steps of a pack of results.
#pragma once

#include "conv/depthwise/depthwise.h"
#include "device/activation.cuh"
#include "tile/sm80/instructions.cuh"

namespace hpc::conv::depthwise {

template <class T>
__device__ __forceinline__ Pack<T> activated(Activation kind, Pack<T> pack) {
  with_activation(kind, [&]<Activation kKind>() {
    if constexpr (kKind != Activation::kNone) {
      pack = Pack<T>::from([&](int i) { return activate<kKind, T>(pack[i]); });
    }
  });
  return pack;
}

// Stores the elements [first, end) of an aligned pack. The bounds may lie beyond it.
template <class T>
__device__ __forceinline__ void store_part(const Pack<T>& pack, T* target, int first, int end) {
  const uint4 bits = bits_as<uint4>(pack);
  if (first <= 0 && end >= kPackSize<T>) return sm80::store_if(true, target, bits);
  const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
  using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
#pragma unroll
  for (int i = 0; i < kPackSize<T>; ++i) {
    const Bits element = words[i * sizeof(T) / 4] >> i * sizeof(T) % 4 * 8;
    sm80::store_if(first <= i && i < end, target + i, element);
  }
}

// `target` is in the task's `out`, and `pack` holds the sums with their bias and residual.
template <bool kFuses, class T>
__device__ __forceinline__ void store_finished(const Task& task, Pack<T> pack, T* target, int first,
                                               int end) {
  if (kFuses && task.filter.activation != Activation::kNone) {
    if (T* kept = static_cast<T*>(task.filter.kept)) {
      store_part(pack, kept + (target - static_cast<T*>(task.out.data)), first, end);
    }
    pack = activated(task.filter.activation, pack);
  }
  store_part(pack, target, first, end);
}

}  // namespace hpc::conv::depthwise
