// What the kernels on compressed rows share: reading indices, searching them, and dispatch.
#pragma once

#include "core/launch.cuh"
#include "device/pack.cuh"
#include "sparse/unstructured/products.h"

namespace hpc::sparse {

constexpr int kThreads = 256;

__device__ __forceinline__ int64_t index_at(const Indices& indices, int64_t position) {
  return indices.is_wide ? static_cast<const int64_t*>(indices.data)[position]
                         : static_cast<const int*>(indices.data)[position];
}

// For what is read once, and should leave the caches to the dense rows.
__device__ __forceinline__ int64_t stream_index(const Indices& indices, int64_t position) {
  return indices.is_wide ? __ldcs(static_cast<const int64_t*>(indices.data) + position)
                         : __ldcs(static_cast<const int*>(indices.data) + position);
}

__device__ __forceinline__ bool is_below(int64_t index, int64_t count) {
  return static_cast<uint64_t>(index) < static_cast<uint64_t>(count);
}

template <class Integer>
__device__ __forceinline__ Integer clamped(Integer value, std::type_identity_t<Integer> least,
                                           std::type_identity_t<Integer> most) {
  return max(min(value, most), least);
}

// The first of [begin, end) at which `holds` is false, if it is true up to there and false after.
template <class Holds>
__device__ __forceinline__ int partition_point(int begin, int end, Holds holds) {
#pragma unroll 1
  while (begin < end) {
    const int middle = begin + (end - begin) / 2;
    holds(middle) ? begin = middle + 1 : end = middle;
  }
  return begin;
}

// Calls body<T, kPack>(), for packs of 16 bytes, of two elements or of one.
template <class Body>
void dispatch_rows(const DenseRows& rows, Body body) {
  dispatch_float(rows.dtype, [&]<class T>() {
    dispatch_value<kPackSize<T>, 2, 1>(rows.pack,
                                       [&]<int kPack>() { body.template operator()<T, kPack>(); });
  });
}

}  // namespace hpc::sparse
