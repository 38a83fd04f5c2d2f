#include "device/activation.cuh"
#include "elementwise/launch_map.cuh"
#include "elementwise/maps.h"

namespace hpc::elementwise {
namespace {

template <class T>
struct Gate {
  Activation kind;

  template <int kSize>
  __device__ __forceinline__ Packs<T, kSize> apply(int64_t, Pack<T, kSize> gate,
                                                   Pack<T, kSize> up) const {
    Pack<T, kSize> y;
    with_activation(kind, [&]<Activation kKind>() {
      y = Pack<T, kSize>::from([&](int i) { return activate<kKind, T>(gate[i]) * up[i]; });
    });
    return {y};
  }
};

template <class T>
struct GateGradients {
  Activation kind;

  template <int kSize>
  __device__ __forceinline__ Packs<T, kSize, 2> apply(int64_t, Pack<T, kSize> gate,
                                                      Pack<T, kSize> up,
                                                      Pack<T, kSize> grad) const {
    Pack<T, kSize> grad_gate, grad_up;
    with_activation(kind, [&]<Activation kKind>() {
      grad_gate = Pack<T, kSize>::from([&](int i) {
        const float saved = kKind == Activation::kSigmoid ? logistic<T>(gate[i]) : gate[i];
        return activation_gradient<kKind, T>(saved, grad[i] * up[i]);
      });
      grad_up = Pack<T, kSize>::from([&](int i) { return activate<kKind, T>(gate[i]) * grad[i]; });
    });
    return {grad_gate, grad_up};
  }
};

}  // namespace

void gated_forward(const Context& context, const ActivationParams& params) {
  dispatch_float(params.call.plan->dtypes[0], [&]<class T>() {
    launch_map<T, T, T>(context, params.call, Gate<T>{params.kind});
  });
}

void gated_backward(const Context& context, const ActivationParams& params) {
  dispatch_float(params.call.plan->dtypes[0], [&]<class T>() {
    launch_map<T, T, T, T>(context, params.call, GateGradients<T>{params.kind});
  });
}

}  // namespace hpc::elementwise
