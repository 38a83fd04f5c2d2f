// A tensor seen as dense rows at a fixed distance.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

namespace hpc {

// Filled from `as_rows` in hpc_ops/runtime/layout.py. `data` is null for an absent tensor.
struct Rows {
  const void* data;
  int64_t stride;  // In elements.

  template <class T>
  __host__ __device__ const T* row(int64_t index) const {
    return static_cast<const T*>(data) + index * stride;
  }
};

template <class Integer>
__host__ __device__ constexpr Integer ceil_div(Integer count, std::type_identity_t<Integer> size) {
  return (count + size - 1) / size;
}

}  // namespace hpc
