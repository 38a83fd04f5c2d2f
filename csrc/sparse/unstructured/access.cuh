// What the kernels on compressed rows share: reading indices, searching them, and dispatch.
#pragma once

#include "core/launch.cuh"
#include "device/pack.cuh"
#include "sparse/unstructured/products.h"

namespace hpc::sparse {

constexpr int kThreads = 256;

__device__ __forceinline__ const int* address_of(const Indices& indices, int position) {
  return indices.data + int64_t{position} * indices.stride;
}

__device__ __forceinline__ int index_at(const Indices& indices, int position) {
  return *address_of(indices, position);
}

__device__ __forceinline__ bool is_below(int index, int count) {
  return static_cast<unsigned>(index) < static_cast<unsigned>(count);
}

// Negative numbers become `most` too.
__device__ __forceinline__ int at_most(unsigned value, unsigned most) { return min(value, most); }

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

// The same over [0, end), for a whole warp, which narrows the range 32-fold at each step.
template <class Holds>
__device__ __forceinline__ int warp_partition_point(unsigned end, Holds holds) {
  unsigned begin = 0;
#pragma unroll 1
  while (begin < end) {
    const unsigned step = ceil_div(end - begin, kWarpSize);
    const unsigned last = begin + (threadIdx.x % kWarpSize + 1) * step - 1;
    begin += __popc(__ballot_sync(kFullWarp, last < end && holds(last))) * step;
    end = min(end, begin + step - 1);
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
