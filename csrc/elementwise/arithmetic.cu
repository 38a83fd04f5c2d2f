#include "elementwise/launch_map.cuh"
#include "elementwise/maps.h"

namespace hpc::elementwise {
namespace {

template <class T, class Y>
struct Axpby {
  float a, b;

  template <int kSize>
  __device__ __forceinline__ Packs<T, kSize> apply(int64_t, Pack<T, kSize> x,
                                                   Pack<Y, kSize> y) const {
    return {Pack<T, kSize>::from([&](int i) { return fmaf(b, y[i], a * x[i]); })};
  }
};

template <class T>
struct AxpbyGradients {
  float a, b;

  template <int kSize>
  __device__ __forceinline__ Packs<T, kSize, 2> apply(int64_t, Pack<T, kSize> grad) const {
    return {Pack<T, kSize>::from([&](int i) { return a * grad[i]; }),
            Pack<T, kSize>::from([&](int i) { return b * grad[i]; })};
  }
};

template <class T>
struct Affine {
  float a, b;

  template <int kSize>
  __device__ __forceinline__ Packs<T, kSize> apply(int64_t, Pack<T, kSize> x) const {
    return {Pack<T, kSize>::from([&](int i) { return fmaf(a, x[i], b); })};
  }
};

}  // namespace

void axpby(const Context& context, const LinearParams& params) {
  dispatch_float(params.call.plan->dtypes[0], [&]<class T>() {
    dispatch_float(params.call.plan->dtypes[2], [&]<class Y>() {
      launch_map<T, T, Y>(context, params.call, Axpby<T, Y>{params.a, params.b});
    });
  });
}

void axpby_backward(const Context& context, const LinearParams& params) {
  dispatch_float(params.call.plan->dtypes[0], [&]<class T>() {
    launch_map<T, T>(context, params.call, AxpbyGradients<T>{params.a, params.b});
  });
}

void affine(const Context& context, const LinearParams& params) {
  dispatch_float(params.call.plan->dtypes[0], [&]<class T>() {
    launch_map<T, T>(context, params.call, Affine<T>{params.a, params.b});
  });
}

}  // namespace hpc::elementwise
