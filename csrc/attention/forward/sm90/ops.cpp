#include "attention/forward/sm90/forward.h"
#include "binding/export.h"

namespace hpc::attention::sm90 {
namespace {

void forward(const Context& context, const ForwardParams& params) {
  dispatch_half(params.call.dtype, [&]<class T>() {
    dispatch_value<64, 96, 128, 256>(params.tiling.depth,
                                     [&]<int kDepth>() { forward_at<T, kDepth>(context, params); });
  });
}

const binding::Export<forward> export_forward("attention_forward_sm90");

}  // namespace
}  // namespace hpc::attention::sm90
