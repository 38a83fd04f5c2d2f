// The definition, with a thread for each element of the result. No value is loaded once and used
// twice, so it waits on the caches. Sums are in fp64, since one long chain in fp32 would drift.
#include "conv/steps/index.cuh"
#include "conv/steps/steps.h"
#include "core/launch.cuh"
#include "core/rows.h"
#include "device/activation.cuh"

namespace hpc::conv::steps {
namespace {

template <class T>
__device__ double value(const T* tensor, int64_t offset) {
  return static_cast<float>(tensor[offset]);
}

template <class T>
__device__ double y_element(const T* x, const T* weight, const Geometry& g, int4 at) {
  const auto [n, k, p, q] = at;
  const int channels = g.channels / g.groups, first = k / (g.filters / g.groups) * channels;
  double sum = 0;
  for (int c = 0; c < channels; ++c) {
    for (int r = 0; r < g.kernel_h; ++r) {
#pragma unroll 1
      for (int s = 0; s < g.kernel_w; ++s) {
        sum += value(weight, weight_sizes(g).offset(k, c, r, s)) *
               tapped(x, g, n, first + c, p, q, r, s);
      }
    }
  }
  return sum;
}

template <class T>
__device__ double x_element(const T* y, const T* weight, const Geometry& g, int4 at) {
  const auto [n, c, h, w] = at;
  const int channels = g.channels / g.groups, filters = g.filters / g.groups;
  double sum = 0;
  for (int r = 0; r < g.kernel_h; ++r) {
    for (int s = 0; s < g.kernel_w; ++s) {
      const int down = h + g.pad_h - r * g.dilation_h, across = w + g.pad_w - s * g.dilation_w;
      if (down < 0 || across < 0 || down % g.stride_h || across % g.stride_w) continue;
      const int p = down / g.stride_h, q = across / g.stride_w;
      if (p >= g.out_height || q >= g.out_width) continue;
#pragma unroll 1
      for (int k = c / channels * filters; k < (c / channels + 1) * filters; ++k) {
        sum += value(weight, weight_sizes(g).offset(k, c % channels, r, s)) *
               value(y, y_sizes(g).offset(n, k, p, q));
      }
    }
  }
  return sum;
}

template <class T>
__device__ double weight_element(const T* y, const T* x, const Geometry& g, int4 at) {
  const auto [k, c, r, s] = at;
  const int first = k / (g.filters / g.groups) * (g.channels / g.groups);
  double sum = 0;
  for (int n = 0; n < g.batch; ++n) {
    for (int p = 0; p < g.out_height; ++p) {
#pragma unroll 1
      for (int q = 0; q < g.out_width; ++q) {
        sum += value(y, y_sizes(g).offset(n, k, p, q)) * tapped(x, g, n, first + c, p, q, r, s);
      }
    }
  }
  return sum;
}

template <class T>
__global__ void __launch_bounds__(kThreads, 4)
    naive_kernel(const __grid_constant__ NaiveParams params, Sizes sizes) {
  await_prior_kernels();
  const int64_t index = thread_index();
  if (index >= sizes.count()) return;
  T *x = static_cast<T*>(params.x), *weight = static_cast<T*>(params.weight),
    *y = static_cast<T*>(params.y);
  const int4 at = sizes.coordinates(index);
  if (params.written == Written::kX) {
    x[index] = static_cast<float>(x_element(y, weight, params.geometry, at));
  } else if (params.written == Written::kWeight) {
    weight[index] = static_cast<float>(weight_element(y, x, params.geometry, at));
  } else {
    const Fusion& fusion = params.fusion;
    double sum = y_element(x, weight, params.geometry, at);
    if (fusion.bias) sum += value(static_cast<const T*>(fusion.bias), at.y);
    if (fusion.residual) sum += value(static_cast<const T*>(fusion.residual), index);
    const T rounded = static_cast<float>(sum);
    if (fusion.kept) static_cast<T*>(fusion.kept)[index] = rounded;
    with_activation(fusion.activation,
                    [&]<Activation kKind>() { y[index] = activate<kKind, T>(rounded); });
  }
}

}  // namespace

void naive(const Context& context, const NaiveParams& params) {
  const Geometry& g = params.geometry;
  const Sizes all[] = {y_sizes(g), x_sizes(g), weight_sizes(g)};
  const Sizes sizes = all[static_cast<int>(params.written)];
  dispatch_float(params.dtype, [&]<class T>() {
    launch<naive_kernel<T>>(context, {ceil_div(sizes.count(), kThreads), kThreads}, params, sizes);
  });
}

}  // namespace hpc::conv::steps
