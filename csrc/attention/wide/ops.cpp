#include "attention/wide/wide.h"
#include "binding/export.h"

namespace hpc::attention::wide {
namespace {

void backward(const Context& context, const BackwardParams& params) {
  query_gradient(context, params);
  key_gradients(context, params);
}

const binding::Export<forward> export_forward("attention_wide_forward");
const binding::Export<backward> export_backward("attention_wide_backward");

}  // namespace
}  // namespace hpc::attention::wide
