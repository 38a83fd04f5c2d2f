// Between a flat index and four coordinates, in a dense array.
#pragma once

#include <cstdint>

#include "conv/geometry.h"

namespace hpc::conv::steps {

constexpr int kThreads = 256;

struct Sizes {
  int a, b, c, d;

  __host__ __device__ int64_t count() const { return int64_t{a} * b * c * d; }

  __device__ int64_t offset(int i, int j, int k, int l) const {
    return ((int64_t{i} * b + j) * c + k) * d + l;
  }

  __device__ int4 coordinates(int64_t index) const {
    return make_int4(index / d / c / b, index / d / c % b, index / d % c, index % d);
  }
};

inline __host__ __device__ Sizes x_sizes(const Geometry& g) {
  return {g.batch, g.channels, g.height, g.width};
}

inline __host__ __device__ Sizes y_sizes(const Geometry& g) {
  return {g.batch, g.filters, g.out_height, g.out_width};
}

inline __host__ __device__ Sizes weight_sizes(const Geometry& g) {
  return {g.filters, g.channels / g.groups, g.kernel_h, g.kernel_w};
}

inline __device__ int64_t thread_index() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }

// What tap (r, s) sees from the output's pixel (p, q).
template <class T>
__device__ float tapped(const T* x, const Geometry& g, int n, int c, int p, int q, int r, int s) {
  const int h = p * g.stride_h + r * g.dilation_h - g.pad_h;
  const int w = q * g.stride_w + s * g.dilation_w - g.pad_w;
  const bool is_inside = h >= 0 && h < g.height && w >= 0 && w < g.width;
  return is_inside ? static_cast<float>(x[x_sizes(g).offset(n, c, h, w)]) : 0.f;
}

}  // namespace hpc::conv::steps
