#include "device/activation.cuh"
#include "elementwise/launch_map.cuh"
#include "elementwise/maps.h"

namespace hpc::elementwise {
namespace {

template <class T>
struct Activate {
  Activation kind;

  template <int kSize>
  __device__ __forceinline__ Packs<T, kSize> apply(int64_t, Pack<T, kSize> x) const {
    Pack<T, kSize> y;
    with_activation(kind, [&]<Activation kKind>() {
      y = Pack<T, kSize>::from([&](int i) { return activate<kKind, T>(x[i]); });
    });
    return {y};
  }
};

template <class T>
struct ActivationGradient {
  Activation kind;

  template <int kSize>
  __device__ __forceinline__ Packs<T, kSize> apply(int64_t, Pack<T, kSize> saved,
                                                   Pack<T, kSize> grad) const {
    Pack<T, kSize> result;
    with_activation(kind, [&]<Activation kKind>() {
      result = Pack<T, kSize>::from(
          [&](int i) { return activation_gradient<kKind, T>(saved[i], grad[i]); });
    });
    return {result};
  }
};

}  // namespace

void activation_forward(const Context& context, const ActivationParams& params) {
  dispatch_float(params.call.plan->dtypes[0], [&]<class T>() {
    launch_map<T, T>(context, params.call, Activate<T>{params.kind});
  });
}

void activation_backward(const Context& context, const ActivationParams& params) {
  dispatch_float(params.call.plan->dtypes[0], [&]<class T>() {
    launch_map<T, T, T>(context, params.call, ActivationGradient<T>{params.kind});
  });
}

}  // namespace hpc::elementwise
