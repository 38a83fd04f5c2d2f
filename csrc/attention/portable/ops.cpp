#include "attention/portable/portable.h"
#include "binding/export.h"

namespace hpc::attention::portable {
namespace {

template <class Body>
void with_kernels(DType dtype, int depth, Body body) {
  dispatch_half(dtype, [&]<class T>() {
    dispatch_value<32, 64, 96, 128, 256>(depth, [&]<int kDepth>() { body(Kernels<T, kDepth>()); });
  });
}

void forward(const Context& context, const ForwardParams& params) {
  with_kernels(params.call.dtype, params.tiling.depth,
               [&](auto kernels) { kernels.forward(context, params); });
}

void backward(const Context& context, const BackwardParams& params) {
  with_kernels(params.call.forward.dtype, params.keys.depth,
               [&](auto kernels) { kernels.backward(context, params); });
}

const binding::Export<forward> export_forward("attention_forward_portable");
const binding::Export<backward> export_backward("attention_backward_portable");

}  // namespace
}  // namespace hpc::attention::portable
